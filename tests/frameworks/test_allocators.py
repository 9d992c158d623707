"""The memory probes against the real CPU builds: they leave each framework alone, and the names that they use exist."""

import textwrap

import pytest

from tests.frameworks.support import program

# The import; what the script may configure only before the framework is initialised; and some work.
FRAMEWORKS = {
    "jax": (
        "import jax",
        "jax.distributed.initialize('127.0.0.1:12355', 1, 0)",
        "jax.numpy.ones(1000).sum().item()",
    ),
    "tensorflow": (
        "import tensorflow as tf; cpu, = tf.config.list_physical_devices('CPU')",
        "tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)",
        "tf.ones(1000).numpy()",
    ),
    "paddle": (
        "import paddle",
        "assert paddle.base.core.host_memory_stat_peak_value('Allocated', 0) == 0",
        "paddle.ones([1000]).numpy()",
    ),
    "mindspore": (
        "import mindspore",
        "mindspore.set_device('CPU')",
        "mindspore.ops.relu(mindspore.Tensor([1.0])).asnumpy()",
    ),
}


@pytest.fixture
def python(processes, offline):
    def start(code, environment="frameworks"):
        return processes.start(*offline, program(environment), processes.script(code))

    return start


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_a_run_initialises_nothing_prints_nothing_and_reports_no_gpu(python, scrape, framework):
    imports, configure, work = FRAMEWORKS[framework]
    job = python(f"""
        {imports}
        def watched(action):
            before = set(sys.modules)
            print('<', end='', file=sys.stderr, flush=True)
            action()
            print('>', file=sys.stderr, flush=True)
            assert not [name for name in set(sys.modules) - before if name.startswith('{framework}')]
        runs = []
        watched(lambda: runs.append(Run()))
        watched(lambda: runs[0].step(1.0))
        assert 'otel_train.probes.allocators.{framework}' in sys.modules
        {configure}
        {work}
        watched(lambda: runs[0].step(2.0))
        watched(runs[0].close)
    """)

    assert (job.finish(), job.log.count("<>\n")) == ("", 4), job.log
    metrics = scrape()
    assert metrics.value("training_loss") == 2
    assert "training_gpu" not in metrics.text
    assert "_allocator" not in metrics.text


def test_jax_has_what_its_probe_reads(python):
    python("""
        import jax
        from jax._src import xla_bridge
        from otel_train.probes.allocators import jax as probe
        assert xla_bridge._backends == {}
        device, = jax.local_devices()
        probe._accelerator_client = lambda bridge: bridge._backends['cpu']
        allocator = probe.find(jax, True)
        assert (list(allocator.devices_in_use()), allocator.memory(0)) == ([], None)
        type(device).memory_stats = lambda device: {'bytes_in_use': 5, 'bytes_limit': 9}
        assert list(allocator.devices_in_use()) == [(0, 'cpu', '', False, 9)]
        assert device.local_hardware_id == 0
    """).finish()


@pytest.mark.parametrize("environment", ["frameworks", "opennmt"])
def test_tensorflow_has_what_its_probe_reads(python, environment):
    script = """
        os.environ['TF_CPU_ALLOCATOR_USE_BFC'] = 'true'  # The default allocator keeps statistics only on some CPUs.
        import tensorflow as tf
        from tensorflow.python.eager.context import context_safe
        from otel_train.probes.allocators import tensorflow as probe
        tf.ones(1)
        context = context_safe()
        assert context._initialized and context.num_gpus() == 0
        assert list(probe.TensorFlowAllocator(tf, context).devices_in_use()) == []
        assert probe._limits(context) == {'CPU:0': 256 * 2**20}
        assert probe._cuda_ordinals(context) == []
        assert set(context.get_memory_info('CPU:0')) == {'current', 'peak'}
        assert context.get_logical_device_configuration(context.get_visible_devices('CPU')[0]) is None
        assert tf.config.LogicalDeviceConfiguration().experimental_device_ordinal is None
        assert tf.sysconfig.get_build_info()['is_cuda_build'] is False
    """
    python(script, environment).finish()


def test_paddle_has_what_its_probe_reads(python):
    python("""
        import paddle
        from otel_train.probes.allocators import paddle as probe
        core = sys.modules['paddle.base.core']
        assert probe.PaddleAllocator(core).memory(15)[:2] == (0, 0)
        assert core.device_memory_stat_current_value('Reserved', 15) == 0
        assert (core.is_compiled_with_cuda(), core.is_compiled_with_rocm()) == (False, False)
        paddle.set_flags({'FLAGS_gpu_memory_limit_mb': 7})
        assert core.globals()['FLAGS_gpu_memory_limit_mb'] == 7
    """).finish()


# MindSpore's CPU backend goes through the same calls as its others, and gives zeros.
MINDSPORE_CPU_AS_A_DEVICE = """
import mindspore, numpy
from otel_train.probes.allocators import mindspore as probe
probe._TARGETS = ('CPU',)
run = Run()
"""


def test_mindspores_device_is_read_only_after_the_script_has_initialised_it(python, scrape):
    script = """
        run.step(1.0)
        assert probe.find(mindspore, True) is None
        mindspore._c_expression._wait_pipeline()
        mindspore.set_device('CPU', 3)
        mindspore.ops.relu(mindspore.Tensor([1.0])).asnumpy()
        run.step(1.0)
        assert probe._setting(mindspore._c_expression, 'device_id') == 3
    """
    python(MINDSPORE_CPU_AS_A_DEVICE + textwrap.dedent(script)).finish()

    assert scrape().value("otel_train_probe_success", probe="mindspore_allocator") == 1


def test_reading_mindspores_pool_does_not_hide_a_failed_operator(python):
    script = """
        table = mindspore.Tensor(numpy.ones((3, 3), 'f'))
        mindspore.ops.relu(table).asnumpy()
        rows = mindspore.ops.gather(table, mindspore.Tensor(numpy.array([7])), 0)
        print('queued')
        run.step(1.0)
        print('went on')
    """
    job = python(MINDSPORE_CPU_AS_A_DEVICE + textwrap.dedent(script))

    assert job.finish(status=1) == "queued\n"
    assert "should be in the range [0, 3)" in job.log
    assert "otel_train:" not in job.log
