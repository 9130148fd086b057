// Draws the sections of parts.py. Text reaches the page only as textContent.
// Drawing a section again changes only what differs, so scroll, zoom and selection stay as they are.
"use strict";

const FLASH_MS = 1500;
const NUMBER = /^(up to )?-?[\d.,]+(%| to [\d.,]+)?$/;
const drawnWith = new WeakMap();

function add(parent, tag, text = "", className = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { textContent: text, className }));
}

// Calls `fill` only if the node was last drawn from other data.
function whenChanged(node, data, fill) {
  const text = JSON.stringify(data);
  if (drawnWith.get(node) === text) return;
  drawnWith.set(node, text);
  fill(node);
}

function refill(node, data, fill) {
  whenChanged(node, data, () => {
    node.replaceChildren();
    fill(node);
    node.hidden = !node.hasChildNodes() && !node.matches("td, th");
  });
}

function discard(node) {
  [node, ...node.querySelectorAll(".js-plotly-plot")].filter((each) => each.data).forEach(Plotly.purge);
  node.remove();
}

// Gives the parent one child for each key, in order. It keeps those that it has, and moves as few as it can.
function keyed(parent, keys, make) {
  const seen = new Map();
  const unique = keys.map((key) => `${key}/${seen.set(key, (seen.get(key) ?? 0) + 1).get(key)}`);
  const wanted = new Set(unique);
  [...parent.children].filter((child) => !wanted.has(child.key)).forEach(discard);
  const kept = new Map([...parent.children].map((child) => [child.key, child]));
  return unique.map((key, at) => {
    const child = kept.get(key) ?? Object.assign(make(), { key });
    if (parent.children[at] !== child) parent.insertBefore(child, parent.children[at] ?? null);
    return child;
  });
}

function button(parent, text, act, className = "") {
  const made = add(parent, "button", text, className);
  made.onclick = () => act(made);
  return made;
}

// The copy command, unlike navigator.clipboard, also works on a page that came over plain HTTP.
function copy(text, pressed) {
  const fill = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  document.addEventListener("copy", fill);
  pressed.dataset.label ??= pressed.textContent;
  pressed.textContent = document.execCommand("copy") ? "Copied" : "Not copied";
  document.removeEventListener("copy", fill);
  setTimeout(() => (pressed.textContent = pressed.dataset.label), FLASH_MS);
}

function download(text, name) {
  const href = `data:application/json;charset=utf-8,${encodeURIComponent(text)}`;
  Object.assign(document.createElement("a"), { href, download: name }).click();
}

// Writes text in which each term, whether it is the whole text or one word, explains itself under the pointer.
function writeExplained(cell, text, terms) {
  for (const piece of Object.hasOwn(terms, text) ? [text] : text.split(/( )/)) {
    if (Object.hasOwn(terms, piece)) add(cell, "abbr", piece).title = terms[piece];
    else cell.append(piece);
  }
  cell.normalize();
}

function drawCells(row, tag, texts, aligns, terms) {
  keyed(row, texts.map(() => tag), () => document.createElement(tag)).forEach((cell, at) => {
    cell.className = aligns[at];
    refill(cell, texts[at], () => writeExplained(cell, texts[at], terms));
  });
}

function drawTable(scroller, { columns, index, data }, terms, follow) {
  if (!scroller.firstChild) add(scroller, "table").createTHead().insertRow().closest("table").createTBody();
  const table = scroller.firstChild;
  const filled = columns.map((_, at) => data.map((row) => row[at]).filter((cell) => cell !== null && cell !== ""));
  const isFigure = (cell) => typeof cell === "number" || NUMBER.test(cell);
  const aligns = filled.map((cells) => (cells.length && cells.every(isFigure) ? "number" : ""));
  const decimals = (cell) => (typeof cell === "number" ? (`${cell}`.split(".")[1]?.length ?? 0) : 0);
  const digits = filled.map((cells) => Math.max(0, ...cells.map(decimals)));
  drawCells(table.tHead.rows[0], "th", columns, aligns, terms);
  keyed(table.tBodies[0], index, () => document.createElement("tr")).forEach((row, number) => {
    const texts = data[number].map((cell, at) => (typeof cell === "number" ? cell.toFixed(digits[at]) : (cell ?? "")));
    drawCells(row, "td", texts, aligns, terms);
    if (!follow) return;
    row.dataset.link = index[number];
    row.tabIndex = 0;
    row.onclick = () => getSelection().containsNode(row, true) && !getSelection().isCollapsed || follow(index[number]);
    row.onkeydown = (event) => void (event.key === "Enter" && follow(index[number]));
  });
}

function drawTables(parent, tables, terms, follow) {
  const make = () => Object.assign(document.createElement("div"), { className: "scroller" });
  keyed(parent, tables.map(({ columns }) => columns[0]), make).forEach((scroller, at) =>
    drawTable(scroller, tables[at], terms, at === 0 && follow));
}

// Every cell exists before any figure is drawn, so that each is drawn at its final width.
function drawFigures(parent, figures, follow) {
  const names = figures.map(({ layout }) => layout.xaxis.title.text);
  keyed(parent, names, () => document.createElement("div")).forEach((cell, at) =>
    whenChanged(cell, figures[at], () => {
      const { data, layout } = structuredClone(figures[at]);
      const isNew = !cell.data;
      cell.style.height = `${layout.height}px`;
      Plotly.react(cell, data, { ...layout, uirevision: true }, { responsive: true, displayModeBar: false });
      if (!isNew || !follow) return;
      cell.on("plotly_click", ({ points: [point] }) => point.customdata && follow(point.customdata));
      cell.on("plotly_hover", ({ points: [point] }) => cell.classList.toggle("pointing", !!point.customdata));
      cell.on("plotly_unhover", () => cell.classList.remove("pointing"));
    }));
}

function drawFacts(parent, facts) {
  keyed(parent, facts.map(([label]) => label), () => document.createElement("div")).forEach((tile, at) =>
    refill(tile, facts[at], () => {
      const [label, value, unit, notes, share] = facts[at];
      tile.className = "fact";
      add(tile, "span", label);
      add(add(tile, "span"), "strong", value).after(` ${unit}`);
      notes.forEach((note) => add(tile, "small", note));
      if (share !== null) add(add(tile, "div", "", "gauge"), "i").style.width = `${share * 100}%`;
    }));
  parent.hidden = !facts.length;
}

function drawCommands(parent, commands) {
  for (const [purpose, line] of commands) {
    const command = add(parent, "div", purpose, "command");
    button(command, "Copy", (pressed) => copy(line, pressed));
    const pre = add(command, "pre");
    line.split(/(?<= )(?=--)/).forEach((flag) => add(pre, "span", flag));
  }
}

function drawActions(parent, { anchor, config, can_model }, actions) {
  if (config) {
    add(parent, "b", anchor === "best" ? "The best config" : "Its config");
    button(parent, "Copy JSON", (pressed) => copy(config, pressed), "first");
    button(parent, "Download JSON", () => download(config, "config.json"));
  }
  if (config && anchor === "best") button(parent, "Details", actions.showBest);
  if (can_model && actions.model) button(parent, "Run the timing model now", actions.model, "first");
}

function newSection() {
  const section = document.createElement("section");
  const parts = {
    title: add(section, "h2"),
    note: add(section, "p", "", "note"),
    facts: add(section, "div", "", "facts"),
    actions: add(section, "div", "", "actions"),
    split: add(section, "div", "", "split"),
    figures: add(section, "div", "", "figures"),
    tables: add(section, "div", "", "tables"),
    remarks: add(section, "ul", "", "remarks"),
    commands: add(section, "div"),
  };
  return Object.assign(section, { parts: { ...parts, left: add(parts.split, "div"), right: add(parts.split, "div") } });
}

// `actions` has `variant` and `problem`, which follow a link, `showBest`, and `model` where the model can be run.
function drawSections(view, sections, actions) {
  keyed(view, sections.map(({ anchor }) => anchor), newSection).forEach((node, at) => {
    const { parts } = node;
    const section = sections[at];
    const { figures, tables, terms, beside } = section;
    const follow = actions[section.links];
    node.dataset.anchor = section.anchor;
    refill(parts.title, section.title, (title) => title.append(section.title));
    refill(parts.note, section.note, (note) => section.note && note.append(section.note));
    drawFacts(parts.facts, section.facts);
    refill(parts.actions, [section.config, section.can_model], (row) => drawActions(row, section, actions));
    drawTables(parts.left, beside ? tables.slice(0, 1) : [], terms, follow);
    drawTables(parts.tables, beside ? tables.slice(1) : tables, terms, !beside && follow);
    parts.split.classList.toggle("with-figures", beside > 0 && figures.length > 0);
    drawFigures(parts.right, figures.slice(0, beside), follow);
    drawFigures(parts.figures, figures.slice(beside), follow);
    refill(parts.remarks, section.remarks, (list) => section.remarks.forEach((remark) => add(list, "li", remark)));
    refill(parts.commands, section.commands, (list) => drawCommands(list, section.commands));
  });
}
