"""Progress on stderr: a bar in a terminal or a notebook, and a line now and then in a log."""

import io
import sys
import time

from tqdm import tqdm

LOG_SECONDS = 10
_FORMAT = "{desc} {percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt} steps, {rate_noinv_fmt}, {remaining} left{postfix}"


class Progress:
    """Steps are those of one run, summed over the waves that go one after another."""

    def __init__(self, total: int, done: int, enabled: bool) -> None:
        live = sys.stderr.isatty() or "ipykernel" in sys.modules
        self._logs = enabled and not live
        self._logged_at = 0.0
        self._bar = tqdm(
            total=total,
            initial=done,
            file=sys.stderr if enabled and live else _Nowhere(),
            bar_format="{desc}",
            desc="compiling",
            unit=" steps",
            unit_scale=True,
            dynamic_ncols=live,
            mininterval=0.2,
            miniters=1,
        )

    def compiling(self) -> None:
        self._bar.bar_format = "{desc}"
        self._bar.set_description_str("compiling...")
        self._log(force=True)

    def training(self, label: str) -> None:
        self._bar.bar_format = _FORMAT.replace("|{bar}|", "") if self._logs else _FORMAT
        self._logged_at = time.monotonic()
        self._bar.unpause()  # the rate leaves out compiling
        self._bar.set_description_str(label)

    def advance(self, steps: int) -> None:
        self._bar.update(steps)
        self._log()

    def scored(self, score: float) -> None:
        self._bar.set_postfix_str(f"score {score:.4g}", refresh=False)

    def close(self) -> None:
        self._log(force=self._bar.bar_format != "{desc}")
        self._bar.close()

    def _log(self, force: bool = False) -> None:
        if self._logs and (force or time.monotonic() - self._logged_at > LOG_SECONDS):
            self._logged_at = time.monotonic()
            print(self._bar, file=sys.stderr, flush=True)


class _Nowhere(io.StringIO):
    def write(self, text: str) -> int:
        return len(text)
