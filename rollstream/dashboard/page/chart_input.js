// The cursor that charts share, and moving it and zooming by mouse, touch and keyboard.

const DRAG_PIXELS = 8;

// It holds a step and no place on the screen, so it stays on that step as the curves grow.
export class Cursor extends EventTarget {
  #pinned = null;
  #hovered = null;

  get step() {
    return this.#hovered ?? this.#pinned;
  }

  get pinned() {
    return this.#pinned;
  }

  within(first, last) {
    return this.step >= first && this.step <= last ? this.step : null;
  }

  hover(step) {
    this.#move(this.#pinned, step);
  }

  pin(step) {
    this.#move(step, null);
  }

  #move(pinned, hovered) {
    if (pinned === this.#pinned && hovered === this.#hovered) return;
    [this.#pinned, this.#hovered] = [pinned, hovered];
    this.dispatchEvent(new Event("move"));
  }
}

function listenToPointers(chart) {
  const { plot, cursor } = chart;
  const pressed = new Map(); // where each pointer went down, and where it is
  let isPinch = false;
  let lastSeen = "";

  function endPinch() {
    const [a, b] = [...pressed.values()].sort((one, other) => one.from - other.from);
    const [from, to] = [chart.stepAt(a.from), chart.stepAt(b.from)];
    const [left, right] = [chart.shareAt(a.to), chart.shareAt(b.to)];
    const span = (to - from) / Math.max(right - left, 0.01);
    chart.zoomTo(from - left * span, from + (1 - left) * span);
  }

  plot.onpointerdown = (event) => {
    if (event.button) return;
    plot.setPointerCapture(event.pointerId);
    pressed.set(event.pointerId, { from: event.clientX, to: event.clientX });
    isPinch = pressed.size > 1;
  };
  plot.onpointermove = (event) => {
    // A browser may repeat the last move when the page is drawn anew.
    if (lastSeen === (lastSeen = `${event.pointerId} ${event.clientX} ${event.clientY}`)) return;
    const press = pressed.get(event.pointerId);
    if (press) press.to = event.clientX;
    if (isPinch && press) {
      const places = [...pressed.values()].map((each) => each.from);
      return chart.select(places.length > 1 ? places : null);
    }
    cursor.hover(chart.nearest(chart.stepAt(event.clientX)));
    if (press && event.pointerType === "mouse") chart.select([press.from, press.to]);
  };
  plot.onpointerup = (event) => {
    const press = pressed.get(event.pointerId);
    if (!press) return;
    if (isPinch) {
      if (pressed.size === 2) endPinch();
    } else if (event.pointerType === "mouse" && Math.abs(press.to - press.from) >= DRAG_PIXELS) {
      const places = [press.from, press.to].map((place) => chart.stepAt(place));
      chart.zoomTo(Math.min(...places), Math.max(...places));
    } else {
      const step = chart.nearest(chart.stepAt(event.clientX));
      cursor.pin(step === cursor.pinned ? null : step);
    }
    plot.onpointercancel(event);
  };
  plot.onpointercancel = (event) => {
    pressed.delete(event.pointerId);
    chart.select(null);
  };
  plot.onpointerleave = () => {
    lastSeen = "";
    cursor.hover(null);
  };
  plot.ondblclick = () => chart.zoomTo(-Infinity, Infinity);
}

function listenToKeys(chart) {
  const { plot, cursor } = chart;
  plot.onkeydown = (event) => {
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    const [first, last] = chart.range;
    const now = cursor.within(first, last) ?? chart.nearest(last);
    const stride = event.shiftKey ? Math.max(1, Math.round((last - first) / 10)) : 1;
    const zoom = (factor) => chart.zoomTo(now - (now - first) * factor, now + (last - now) * factor);
    const action = {
      ArrowLeft: () => cursor.pin(chart.next(now, -stride)),
      ArrowRight: () => cursor.pin(chart.next(now, stride)),
      Home: () => cursor.pin(chart.nearest(first)),
      End: () => cursor.pin(chart.nearest(last)),
      Escape: () => cursor.pin(null),
      "+": () => zoom(0.5),
      "=": () => zoom(0.5),
      "-": () => zoom(2),
      0: () => chart.zoomTo(-Infinity, Infinity),
    }[event.key];
    if (!action) return;
    event.preventDefault();
    action();
  };
}

export function listen(chart) {
  listenToPointers(chart);
  listenToKeys(chart);
}
