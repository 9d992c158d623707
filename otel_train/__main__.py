from otel_train.cli import main

main(prog_name="otel-train")
