"""Whether the web page stays smooth under a long reply and many chats. Run it as: python -m bench.page

It needs Playwright and Chromium, as `make test-browser` does. The worker only plays back a script.
"""

import argparse
import statistics
import sys

from playwright.sync_api import Browser, expect, sync_playwright

from tests.browser.samples import ADD_CHATS, CODE, MARKDOWN, tokens_of
from tests.browser.stage import Stage, launch_chromium
from tests.browser.user import DESKTOP, User

FRAME_TARGET_MS = 100
LIST_TARGET_MS = 500
TOKENS_PER_S = 200
RELOADS = 5

_RECORD_FRAMES = """() => {
    window.longFrames = [];
    new PerformanceObserver((list) => longFrames.push(...list.getEntries().map(({duration}) => duration)))
        .observe({type: "long-animation-frame"});
}"""
# From the start of the navigation to the frame after the one that drew the rows.
_TIME_LIST = """window.listed = new Promise((resolve) => (function look() {
    if (document.querySelector(".chat-row")) requestAnimationFrame(() => resolve(performance.now()));
    else requestAnimationFrame(look);
})())"""


def stream(browser: Browser, stage: Stage, tokens: list[str]) -> tuple[list[float], float]:
    """The frames of over 50 ms, and the seconds of CPU that the page's thread took."""
    with browser.new_context(**DESKTOP) as context:
        user = User(context, stage.url)
        expect(user.page.locator("#model")).to_have_value("sapling")
        tools = context.new_cdp_session(user.page)
        tools.send("Performance.enable", {"timeDomain": "threadTicks"})
        stage.script, stage.worker.stepper.step_s = tokens, 1 / TOKENS_PER_S
        user.page.evaluate(_RECORD_FRAMES)
        user.say("Go on.")
        # Playwright's own search of a large page, in every frame, would count as the page's work.
        is_done = "() => document.querySelector('.assistant[aria-busy=false]')"
        user.page.wait_for_function(is_done, polling=500, timeout=0)
        frames = user.page.evaluate("longFrames")
        metrics = {each["name"]: each["value"] for each in tools.send("Performance.getMetrics")["metrics"]}
        expect(user.figures).to_contain_text(f"{len(tokens) + 2:,} tokens")
        return frames, metrics["TaskDuration"]


def list_ms(browser: Browser, stage: Stage, chats: int) -> float:
    with browser.new_context(**DESKTOP) as context:
        user = User(context, stage.url)
        user.page.evaluate(ADD_CHATS, chats)
        user.page.add_init_script(_TIME_LIST)
        times = []
        for _ in range(RELOADS):
            user.page.reload()
            times.append(user.page.evaluate("listed"))
            expect(user.chats).to_have_count(chats)
        return statistics.median(times)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=8000)
    parser.add_argument("--chats", type=int, default=500)
    options = parser.parse_args()
    replies = {
        "Markdown": tokens_of(MARKDOWN + "\n", options.tokens),
        "One code block": ["```python\n", *tokens_of(CODE + "\n", options.tokens - 1)],
    }
    met = True
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright, launch_chromium(playwright) as browser, Stage() as stage:
        for name, tokens in replies.items():
            frames, cpu_s = stream(browser, stage, tokens)
            longest = f", the longest {max(frames):.0f} ms" if frames else ""
            print(f"{name}, {len(tokens):,} tokens: {len(frames)} frames of over 50 ms{longest}; {cpu_s:.1f} s of CPU")
            met &= max(frames, default=0) <= FRAME_TARGET_MS
        listed = list_ms(browser, stage, options.chats)
        print(f"{options.chats} chats are listed {listed:.0f} ms after a reload begins")
    return 0 if met and listed <= LIST_TARGET_MS else 1


if __name__ == "__main__":
    sys.exit(main())
