import signal
import sys


def main() -> None:
    # The imports take seconds on a small CPU share. As PID 1, a sidecar would lose a SIGTERM that came meanwhile.
    if sys.argv[1:2] == ["serve"]:
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    from otel_train import cli

    cli.main(prog_name="otel-train")


if __name__ == "__main__":
    main()
