// Keeps a part of the page at its place on the screen, whatever comes or goes above it.
// A browser's own scroll anchoring does not cover what is on the screen, or the top of a page.

// `holds` says whether it must stay put now. Call the returned function when that has changed.
export function keepSteady(part, holds) {
  const root = document.documentElement;
  let place = null;
  let gap = 0;

  const top = () => part.getBoundingClientRect().top + scrollY;

  function setGap(pixels) {
    gap = pixels;
    part.style.translate = gap ? `0 ${gap}px` : "";
  }

  // A page that got shorter than this would be scrolled by the browser.
  function reach(scroll) {
    root.style.minHeight = place == null ? "" : `${scroll + root.clientHeight}px`;
  }

  function correct() {
    const isHeld = !part.hidden && holds();
    root.style.overflowAnchor = isHeld ? "none" : "";
    if (isHeld && place != null && Math.abs(top() - place) > 0.01) {
      // Scrolling makes up for the move, and a gap for what scrolling cannot: below 0, and fractions.
      const wanted = scrollY + top() - place - gap;
      const scroll = Math.max(0, Math.ceil(wanted));
      reach(scroll);
      scrollTo({ top: scroll, behavior: "instant" });
      setGap(scrollY - wanted);
    }
    if (!isHeld) setGap(0);
    place = isHeld ? top() : null;
    reach(scrollY);
  }

  // A click can come between a change and the next frame, so sizes alone would be too late.
  const changes = new MutationObserver(correct);
  changes.observe(document.body, { subtree: true, childList: true, characterData: true, attributeFilter: ["hidden", "class", "open"] });
  new ResizeObserver(correct).observe(document.body);
  addEventListener("scroll", () => reach(scrollY));
  return correct;
}
