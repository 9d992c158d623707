from pathlib import Path

from grafana.generator.files import generated_files

for name, text in generated_files().items():
    (Path(__file__).parents[2] / name).write_text(text)
