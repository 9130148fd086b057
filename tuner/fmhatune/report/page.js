// Draws the answers of page.py. Text reaches the page only as textContent.
"use strict";

const POLL_MS = 2000;
const byId = (id) => document.getElementById(id);
let catalogue;
let shownProblem; // The selector may be ahead of it.
let queue = Promise.resolve();

async function ask(route) {
  if (CARRIED) return CARRIED[route];
  const response = await fetch(`view/${route}`);
  if (!response.ok) throw new Error((await response.json()).detail);
  return response.json();
}

function add(parent, tag, text = "", className = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { textContent: text, className }));
}

function say(id, text) {
  Object.assign(byId(id), { textContent: text, hidden: !text });
}

function drawTable(parent, { columns, data }) {
  const table = add(add(parent, "div"), "table");
  const numbers = columns.map((_, at) => data.map((row) => row[at]).filter((cell) => typeof cell === "number"));
  const digits = numbers.map((cells) => Math.max(0, ...cells.map((cell) => `${cell}`.split(".")[1]?.length ?? 0)));
  const align = (at) => (numbers[at].length ? "number" : "");
  const head = add(table, "tr");
  columns.forEach((name, at) => add(head, "th", name, align(at)));
  for (const cells of data) {
    const row = add(table, "tr");
    cells.forEach((cell, at) => add(row, "td", typeof cell === "number" ? cell.toFixed(digits[at]) : cell, align(at)));
  }
}

function draw(id, sections) {
  const view = byId(id);
  view.style.minHeight = `${view.offsetHeight}px`; // Or the page would jump while it is redrawn.
  view.querySelectorAll(".js-plotly-plot").forEach((plot) => Plotly.purge(plot));
  view.replaceChildren();
  for (const { title, note, figures, tables, code } of sections) {
    add(view, "h2", title);
    if (note) add(view, "p", note);
    const grid = add(view, "div", "", "figures");
    const cells = figures.map(() => add(grid, "div"));
    structuredClone(figures).forEach(({ data, layout }, at) => {
      cells[at].style.height = `${layout.height}px`;
      Plotly.newPlot(cells[at], data, layout, { responsive: true, displayModeBar: false });
    });
    const row = add(view, "div", "", "tables");
    tables.forEach((table) => drawTable(row, table));
    if (code) add(view, "pre", code);
  }
  view.style.minHeight = "";
}

// Keeps the choice if it is still on offer, and returns it.
function offer(id, choices) {
  const select = byId(id);
  const chosen = select.value;
  select.replaceChildren(...choices.map(([value, name]) => new Option(name, value, false, value === chosen)));
  select.parentElement.hidden = !choices.length;
  return select.value;
}

async function showVariant() {
  const variant = byId("variant").value;
  draw("variant-view", variant ? (await ask(`problem/${shownProblem}/${variant}`)).sections : []);
}

async function showProblem() {
  shownProblem = byId("problem").value;
  const { variants, sections } = await ask(`problem/${shownProblem}`);
  draw("problem-view", sections);
  offer("variant", variants);
  await showVariant();
}

async function showCard() {
  const card = catalogue.cards.find(({ id }) => id === byId("card").value);
  say("banner", card.banner);
  byId("banner").className = card.kind;
  const missing = `${card.left_out} older problem(s) and ${catalogue.left_out} other card(s)`;
  say("left-out", card.left_out || catalogue.left_out ? `This file leaves out ${missing}: tune serve has all.` : "");
  draw("card-view", (await ask(`card/${card.id}`)).sections);
  offer("problem", card.problems);
  await showProblem();
}

async function refresh() {
  const latest = await ask("cards");
  if (latest.stamp === catalogue?.stamp && byId("trouble").hidden) return;
  catalogue = latest;
  if (offer("card", latest.cards.map(({ id, name }) => [id, name]))) await showCard();
  else draw("card-view", latest.sections);
}

// One at a time, so that a slow answer never overwrites a later choice.
function run(step) {
  queue = queue.then(step).then(
    () => say("trouble", ""),
    (error) => say("trouble", `The results cannot be read: ${error.message}`),
  );
  return queue;
}

byId("card").onchange = () => run(showCard);
byId("problem").onchange = () => run(showProblem);
byId("variant").onchange = () => run(showVariant);
(function poll() {
  run(refresh).then(() => CARRIED || setTimeout(poll, POLL_MS));
})();
