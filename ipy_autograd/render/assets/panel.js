// One set of listeners serves every panel on the page, whenever it is added or updated.
(() => {
  if (window.ipyAutogradPanels1) return;
  window.ipyAutogradPanels1 = true;
  const all = (root, selector) => [...root.querySelectorAll(selector)];
  const closest = (event, selector) => event.target.closest?.(".ag " + selector);
  const card = (finding, key) => finding.querySelector(`[data-card="${key}"]`);

  // What a node or a source line stands for: a card, a label, or both.
  function subject(element) {
    const finding = element.closest(".ag-finding");
    if (element.dataset.node) {
      return { node: element.dataset.node, label: card(finding, element.dataset.node).dataset.of };
    }
    return ofLabel(finding, element.dataset.label);
  }

  function ofLabel(finding, label) {
    return { node: finding.querySelector(`[data-of="${label}"]`)?.dataset.card, label: String(label) };
  }

  function light(finding, chosen) {
    const { node, label } = chosen || {};
    for (const row of all(finding, ".ag-row")) row.classList.toggle("ag-lit", row.dataset.label === label);
    for (const shape of all(finding, "[data-node]")) {
      const sameLine = label && card(finding, shape.dataset.node).dataset.of === label;
      shape.classList.toggle("ag-lit", shape.dataset.node === node || Boolean(sameLine));
    }
    for (const one of all(finding, ".ag-card")) one.hidden = one.dataset.card !== node;
  }

  function pin(finding, chosen) {
    finding.pinned = chosen;
    light(finding, chosen);
    const counter = finding.querySelector(".ag-step");
    if (counter) counter.textContent = chosen.label ? `${+chosen.label + 1} of ${events(finding)}` : "";
  }

  const events = (finding) => new Set(all(finding, ".ag-row").map((row) => row.dataset.label)).size;

  function step(finding, by) {
    const count = events(finding);
    const now = finding.pinned?.label ? +finding.pinned.label : by > 0 ? -1 : 0;
    if (count) pin(finding, ofLabel(finding, (now + by + count) % count));
  }

  function show(finding, view) {
    for (const canvas of all(finding, ".ag-canvas")) canvas.hidden = canvas.dataset.view !== view;
    for (const tab of all(finding, "[data-do=chain], [data-do=backward]")) {
      tab.setAttribute("aria-pressed", (tab.dataset.do === "backward") === (view === "backward"));
    }
  }

  const visible = (finding) => finding.querySelector(".ag-canvas:not([hidden])");

  function move(canvas, factor, dx = 0, dy = 0) {
    const old = (factor && canvas.camera) || { x: 0, y: 0, scale: 1 };
    const scale = Math.min(6, Math.max(0.4, old.scale * (factor || 1)));
    const ratio = scale / old.scale;
    const { x, y } = (canvas.camera = { x: old.x * ratio + dx, y: old.y * ratio + dy, scale });
    canvas.firstElementChild.style.transform = `translate(${x}px, ${y}px) scale(${scale})`;
  }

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

  const actions = {
    chain: (finding) => show(finding, "chain"),
    backward: (finding) => show(finding, "backward"),
    previous: (finding) => step(finding, -1),
    next: (finding) => step(finding, 1),
    in: (finding) => move(visible(finding), 1.3),
    out: (finding) => move(visible(finding), 1 / 1.3),
    fit: (finding) => move(visible(finding), 0),
  };

  function activate(element) {
    const finding = element.closest(".ag-finding");
    pin(finding, subject(element));
    if (element.dataset.node && "folds" in card(finding, element.dataset.node).dataset) {
      show(finding, visible(finding).dataset.view === "chain" ? "unfolded" : "chain");
    }
  }

  const TARGET = ":is([data-node], .ag-row)";
  const on = (name, handle) => document.addEventListener(name, handle, { capture: true, passive: false });

  on("mouseover", (event) => {
    const element = closest(event, TARGET);
    if (element) light(element.closest(".ag-finding"), subject(element));
  });
  on("mouseout", (event) => {
    const finding = closest(event, TARGET)?.closest(".ag-finding");
    if (finding) light(finding, finding.pinned);
  });
  on("focusin", (event) => {
    const element = closest(event, TARGET);
    if (element) pin(element.closest(".ag-finding"), subject(element));
  });
  on("click", (event) => {
    const button = closest(event, "button");
    const element = closest(event, TARGET);
    if (button?.dataset.copy) copy(button);
    else if (button) actions[button.dataset.do]?.(button.closest(".ag-finding"));
    else if (element) activate(element);
  });
  on("keydown", (event) => {
    const element = closest(event, TARGET);
    const by = { ArrowRight: 1, ArrowLeft: -1 }[event.key];
    if (!element || !(by || event.key === "Enter") || event.shiftKey || event.ctrlKey) return;
    event.preventDefault();
    event.stopPropagation();
    by ? step(element.closest(".ag-finding"), by) : activate(element);
  });
  on("pointermove", (event) => {
    const canvas = event.buttons === 1 && closest(event, ".ag-canvas");
    if (canvas) move(canvas, 1, event.movementX, event.movementY);
  });
  document.addEventListener("mouseover", (event) => {
    // Only on the canvas itself: a blocking wheel listener on the page would slow all scrolling.
    const canvas = closest(event, ".ag-canvas");
    if (canvas) canvas.onwheel ??= (wheel) => {
      if (!wheel.ctrlKey) return;
      wheel.preventDefault();
      move(canvas, wheel.deltaY < 0 ? 1.1 : 1 / 1.1);
    };
  });
})();
