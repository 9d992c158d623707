"""The roles that a number can have, whether a log prints it or a script gives it to a logger."""

# A batch is a step's number within its epoch.
RANK, STEP, BATCH, EPOCH = "rank", "step", "batch", "epoch"
TOTAL_STEPS, TOTAL_BATCHES, TOTAL_EPOCHS, FIRST_EPOCH = "total_steps", "total_batches", "total_epochs", "first_epoch"
LOSS, LEARNING_RATE, GRADIENT_NORM = "loss", "lr", "grad_norm"
# Steps since the last line whose loss the trainer found not finite, and did not print.
NAN_STEPS = "nan_steps"
TOKEN_RATE, SOURCE_RATE, TARGET_RATE = "tokens_per_second", "source_tokens_per_second", "target_tokens_per_second"
SAMPLE_RATE, STEP_RATE, STEP_TIME, MFU = "samples_per_second", "steps_per_second", "step_time", "mfu"
GPU_USAGE, GPU_PEAK, GPU_CACHE, GPU_CACHE_PEAK = "gpu_memory", "gpu_peak", "gpu_cache", "gpu_cache_peak"
# Of the current stage.
DONE, TOTAL, ITEM_RATE, ETA = "stage_done", "stage_total", "stage_rate", "stage_eta"

# These say who speaks and where training stands.
PLACE = (RANK, STEP, BATCH, EPOCH, TOTAL_STEPS, TOTAL_BATCHES, TOTAL_EPOCHS)
OF_A_STEP = (LOSS, LEARNING_RATE, GRADIENT_NORM)
TOTAL_OF = {STEP: TOTAL_STEPS, BATCH: TOTAL_BATCHES, EPOCH: TOTAL_EPOCHS, DONE: TOTAL}
MEMORY = (GPU_USAGE, GPU_PEAK, GPU_CACHE, GPU_CACHE_PEAK)
RATES = (TOKEN_RATE, SOURCE_RATE, TARGET_RATE, SAMPLE_RATE, STEP_RATE)
