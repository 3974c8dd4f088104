"""Write docs/options.md from the schema."""

from pathlib import Path

from worldmodel.config.describe.reference import options_page

if __name__ == "__main__":
    (Path(__file__).parents[1] / "docs" / "options.md").write_text(options_page(), encoding="utf-8")
