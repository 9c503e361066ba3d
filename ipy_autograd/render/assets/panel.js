// Runs once for each panel, and touches nothing outside it.
(() => {
  const panel = document.currentScript.parentElement;
  const all = (root, selector) => [...root.querySelectorAll(selector)];
  const TARGET = "[data-node], .ag-row";
  const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
  // At scale 1 the smallest text of a drawing is 11 px or a little more. Fit leaves it 9 px.
  const SCALE = { fitted: 0.82, legible: 1, roomy: 1.15, least: 0.2, most: 4 };
  const clamp = (value, low, high) => Math.min(high, Math.max(low, value));

  // One view of a graph. It scrolls where it does not fit, and shrinks only when it is asked to.
  class Canvas {
    constructor(element) {
      this.element = element;
      this.drawings = all(element, "svg");
      new ResizeObserver(() => element.offsetWidth !== this.width && this.reset()).observe(element);
      element.addEventListener("pointermove", (event) => {
        const drags = event.buttons === 1 && event.pointerType === "mouse";
        if (drags) this.pan(-event.movementX, -event.movementY);
      });
      element.addEventListener("wheel", (event) => {
        if (!event.ctrlKey) return;
        event.preventDefault();
        this.zoom(event.deltaY < 0 ? 1.1 : 1 / 1.1);
      }, { passive: false });
    }

    // The scale at which a drawing is as wide as the canvas.
    whole(svg) {
      return (this.width - 14) / svg.getAttribute("width");
    }

    choose(drawing) {
      this.svg = drawing;
      for (const svg of this.drawings) svg.toggleAttribute("hidden", svg !== drawing);
      this.shift = [0, 0];
    }

    // The canvas grows as tall as the drawing, so only its width has to shrink.
    fit() {
      this.choose(this.drawings.reduce((best, svg) => (Math.min(this.whole(svg), 1) > Math.min(this.whole(best), 1) ? svg : best)));
      this.element.classList.add("ag-fitted");
      this.scale = clamp(this.whole(this.svg), SCALE.fitted, this.isFlat ? SCALE.roomy : SCALE.legible);
      this.draw();
      this.revealCause();
    }

    get isFlat() {
      return this.svg.getAttribute("height") < 260;
    }

    reset() {
      this.width = this.element.offsetWidth;
      if (!this.width) return;
      const room = this.width - 12;
      const across = (svg) => +svg.getAttribute("width");
      this.choose(this.drawings.find((svg) => across(svg) <= room) ?? this.drawings.at(-1));
      this.element.classList.remove("ag-fitted");
      this.scale = this.isFlat ? clamp(room / across(this.svg), SCALE.legible, SCALE.roomy) : SCALE.legible;
      this.draw();
      this.revealCause();
    }

    // Each of these gives way to the next, where the canvas cannot show both.
    revealCause() {
      for (const selector of [".ag-saved, .ag-made", ".ag-broken", ".ag-guilty", ".ag-lit"]) {
        this.reveal(this.svg.querySelector(selector));
      }
    }

    draw() {
      this.svg.style.width = `${this.svg.getAttribute("width") * this.scale}px`;
      this.svg.style.translate = `${this.shift[0]}px ${this.shift[1]}px`;
    }

    zoom(factor) {
      this.scale = clamp(this.scale * factor, SCALE.least, SCALE.most);
      this.draw();
    }

    // Scrolls along an axis that overflows, and otherwise slides the drawing a little.
    pan(x, y) {
      const { element } = this;
      const box = this.svg.getBoundingClientRect();
      const spare = [element.clientWidth - box.width, element.clientHeight - box.height];
      this.shift = [x, y].map((by, axis) => {
        const reach = spare[axis] < 0 ? 0 : spare[axis] / 2 + 80;
        return clamp(this.shift[axis] - by, -reach, reach);
      });
      element.scrollBy(spare[0] < 0 ? x : 0, spare[1] < 0 ? y : 0);
      this.draw();
    }

    // Scrolls the canvas, never the page.
    reveal(node) {
      if (!node) return;
      const [inner, outer] = [node, this.element].map((one) => one.getBoundingClientRect());
      const past = (start, end) => Math.min(0, inner[start] - outer[start] - 20) + Math.max(0, inner[end] - outer[end] + 20);
      this.element.scrollBy(past("left", "right"), past("top", "bottom"));
    }
  }

  // A choice is { node, label, line }: a node's has all that it knows, a source line's has no node.
  class Finding {
    constructor(element) {
      this.element = element;
      this.rows = all(element, ".ag-row");
      this.cards = new Map(all(element, "[data-card]").map((card) => [card.dataset.card, card]));
      this.canvases = new Map(all(element, ".ag-canvas").map((one) => [one.dataset.view, new Canvas(one)]));
      this.events = new Set(this.rows.map((row) => row.dataset.label)).size;
      this.pinned = null;
      this.view = "";
      if (this.canvases.size) this.show("chain");
    }

    get canvas() {
      return this.canvases.get(this.view);
    }

    choiceOf(target) {
      const { node } = target.dataset;
      const { label, line, fold } = (node ? this.cards.get(node) : target).dataset;
      return { node, label, line, fold };
    }

    // Whether a node, given by its card, belongs to a choice.
    covers(choice, { card, label, line }) {
      if (choice.node) return card === choice.node || (label !== "" && label === choice.label);
      return label === "" ? line === choice.line : label === choice.label;
    }

    light(choice) {
      for (const row of this.rows) {
        const { label, line } = row.dataset;
        const lit = choice && (choice.label === "" ? line === choice.line : label === choice.label);
        row.classList.toggle("ag-lit", Boolean(lit));
      }
      const cards = [...this.cards.values()].filter((card) => choice && this.covers(choice, card.dataset));
      for (const shape of all(this.element, "[data-node]")) {
        shape.classList.toggle("ag-lit", cards.includes(this.cards.get(shape.dataset.node)));
      }
      const shown = this.cards.get(choice?.node) ?? cards.find((card) => card.dataset.label) ?? cards[0];
      for (const card of all(this.element, ".ag-card")) {
        card.classList.toggle("ag-shown", shown ? card === shown : card.matches(".ag-hint"));
      }
    }

    pin(choice) {
      this.pinned = choice;
      this.light(choice);
      const counter = this.element.querySelector(".ag-step");
      if (counter) counter.textContent = choice?.label ? `${+choice.label + 1} of ${this.events}` : "";
    }

    // Pins a source line, and brings one of its nodes into sight.
    follow(row) {
      this.pin(this.choiceOf(row));
      const lit = () => this.canvas?.svg?.querySelector(".ag-lit");
      if (this.canvas && !lit()) this.show("chain");
      this.canvas?.reveal(lit());
    }

    step(by) {
      const now = this.pinned?.label ? +this.pinned.label : by > 0 ? -1 : 0;
      const next = String((now + by + this.events) % this.events);
      const row = this.rows.find((one) => one.dataset.label === next);
      if (row) this.follow(row);
      return row;
    }

    show(view) {
      this.view = view;
      for (const [name, canvas] of this.canvases) canvas.element.hidden = name !== view;
      for (const tab of all(this.element, "[data-do=chain], [data-do=backward]")) {
        tab.setAttribute("aria-pressed", view.startsWith(tab.dataset.do));
      }
      this.element.querySelector("[data-do=fold]").hidden = !view.endsWith("-unfolded");
      for (const legend of all(this.element, "[data-legend]")) legend.hidden = legend.dataset.legend !== view;
      this.canvas.reset();
    }

    // Shows a view, with the focus on its first node whose fold is `fold`.
    refold(view, fold) {
      this.show(view);
      const shapes = new Map(all(this.canvas.svg, "[data-node]").map((one) => [one.dataset.node, one]));
      const key = [...this.cards.keys()].find((one) => shapes.has(one) && this.cards.get(one).dataset.fold === fold);
      shapes.get(key).focus({ preventScroll: true });
      this.canvas.reveal(shapes.get(key));
    }

    fold() {
      this.refold(this.view.replace("-unfolded", ""), "summary");
    }

    activate(target) {
      const choice = this.choiceOf(target);
      if (choice.fold === "summary") this.refold(`${this.view}-unfolded`, "detail");
      else if (choice.node) this.pin(choice);
      else this.follow(target);
    }

    toggleManual() {
      const page = this.element.querySelector(".ag-manual");
      page.hidden = !page.hidden;
      (page.hidden ? this.element.querySelector("[data-do=manual]") : page).focus({ preventScroll: true });
    }

    // Closes the innermost thing that is open. Returns whether there was one.
    close(target) {
      const section = target.closest("details[open]");
      if (section?.querySelector(".ag-manual:not([hidden])")) this.toggleManual();
      else if (section) {
        section.open = false;
        section.querySelector("summary").focus();
      } else if (this.view.endsWith("-unfolded")) {
        this.fold();
        this.pin(null);
      } else if (this.pinned) this.pin(null);
      else return false;
      return true;
    }

    // Returns whether the key did something.
    press(key, target) {
      const arrow = ARROWS[key];
      if (key === "Escape") return this.close(target);
      if (arrow && target.closest(".ag-canvas")) this.canvas.pan(arrow[0] * 40, arrow[1] * 40);
      else if (arrow && target.matches(".ag-row")) this.step(arrow[0] + arrow[1])?.focus();
      else if ((key === "Enter" || key === " ") && target.matches(TARGET)) this.activate(target);
      else return false;
      return true;
    }
  }

  const ACTIONS = {
    chain: (finding) => { finding.pin(null); finding.show("chain"); },
    backward: (finding) => { finding.pin(null); finding.show("backward"); },
    previous: (finding) => finding.step(-1),
    next: (finding) => finding.step(1),
    in: (finding) => finding.canvas.zoom(1.3),
    out: (finding) => finding.canvas.zoom(1 / 1.3),
    fit: (finding) => finding.canvas.fit(),
    fold: (finding) => finding.fold(),
    manual: (finding) => finding.toggleManual(),
  };

  async function copy(button) {
    const text = new TextDecoder().decode(Uint8Array.from(atob(button.dataset.copy), (c) => c.charCodeAt(0)));
    let done = true;
    try {
      await navigator.clipboard.writeText(text);
    } catch {
      // The clipboard API needs HTTPS or localhost.
      const area = Object.assign(document.createElement("textarea"), { value: text });
      button.after(area);
      area.select();
      done = document.execCommand("copy");
      area.remove();
    }
    button.caption ??= button.textContent;
    button.textContent = done ? "Copied" : "Could not copy";
    setTimeout(() => (button.textContent = button.caption), 1500);
  }

  const findings = new Map(all(panel, ".ag-finding").map((element) => [element, new Finding(element)]));
  const findingOf = (element) => findings.get(element.closest(".ag-finding"));
  const on = (name, selector, handle) => panel.addEventListener(name, (event) => {
    const target = event.target.closest(selector);
    if (target) handle(findingOf(target), target, event);
  });

  on("mouseover", TARGET, (finding, target) => finding.light(finding.choiceOf(target)));
  on("mouseout", TARGET, (finding) => finding.light(finding.pinned));
  on("focusin", TARGET, (finding, target) => finding.pin(finding.choiceOf(target)));
  on("click", TARGET, (finding, target) => finding.activate(target));
  on("click", "[data-copy]", (finding, button) => copy(button));
  on("click", "[data-do]", (finding, control, event) => {
    event.preventDefault();
    ACTIONS[control.dataset.do](finding);
  });

  panel.ipyAutogradKey = (event) => {
    const { key, target } = event;
    if (event.shiftKey || event.ctrlKey || event.altKey || event.metaKey) return;
    const clicks = (key === "Enter" || key === " ") && target.matches("button, summary, a");
    if (clicks) target.click();
    if (clicks || findingOf(target)?.press(key, target)) {
      event.preventDefault();
      event.stopPropagation();
    }
  };
  // A notebook takes keys on their way down, so the panel has to hear them at the window.
  if (!window.ipyAutogradKeys) {
    window.ipyAutogradKeys = (event) => event.target.closest?.(".ag-panel")?.ipyAutogradKey?.(event);
    window.addEventListener("keydown", window.ipyAutogradKeys, true);
  }
})();
