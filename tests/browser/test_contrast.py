"""All text has a contrast of at least 4.5 to 1, in both themes."""

import pytest
from playwright.sync_api import expect

# Paints each text's backgrounds and colour on a canvas, and returns those that are too alike.
FAINT = """() => {
  const canvas = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
  function paint(colour, opacity = 1) {
    Object.assign(canvas, { fillStyle: colour, globalAlpha: opacity }).fillRect(0, 0, 1, 1);
    const [r, g, b] = [...canvas.getImageData(0, 0, 1, 1).data].map((byte) => byte / 255)
      .map((c) => (c <= 0.04045 ? c / 12.92 : ((c + 0.055) / 1.055) ** 2.4));
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  }
  const faint = new Set();
  for (const element of document.querySelectorAll("body *")) {
    const hasText = element.placeholder || [...element.childNodes].some((node) => node.data?.trim());
    if (!hasText || !element.checkVisibility({ opacityProperty: true })) continue;
    const styles = [];
    for (let at = element; at; at = at.parentElement) styles.unshift(getComputedStyle(at));
    const ground = styles.map((style) => paint(style.backgroundColor)).at(-1);
    const { color } = getComputedStyle(element, element.placeholder ? "::placeholder" : null);
    const ink = paint(color, styles.reduce((opacity, style) => opacity * style.opacity, 1));
    const ratio = Math.max(ground / ink, ink / ground);
    if (ratio < 4.5) faint.add(`${element.tagName}.${element.className} ${element.dataset.kind} ${ratio.toFixed(1)}`);
  }
  return [...faint];
}"""
VIEWS = ["conversation", "interventions", "graph", "timeline", "tokens&row=1", "details"]
PLACES = ["", "?run=edge-cases", "compare?id=solved&with=cheated", "rollout?id=branches&turn=2&find=billing"]
PLACES += ["rollout?id=markup", *(f"rollout?id=solved&view={view}&turn=5" for view in VIEWS)]


@pytest.mark.parametrize("theme", ["light", "dark"])
def test_all_text_can_be_read(page, url, played, theme):
    page.emulate_media(color_scheme=theme)
    faint = {}
    for link in [*(f"{url}#/{place}" for place in PLACES), *played.values(), played["files"] + "&view=forks"]:
        page.goto("about:blank")
        page.goto(link)
        expect(page.locator("#live")).to_have_text("live")
        faint |= dict.fromkeys(page.evaluate(FAINT), link.partition("#")[2])
    assert not faint

    page.evaluate("document.querySelector('h1').style.opacity = 0.3")
    assert len(page.evaluate(FAINT)) == 1
