// Chooses what to show. The address alone says what that is: #problem=ID, with &variant=ID or &section=NAME.
"use strict";

const POLL_MS = 2000;
const PATIENCE_MS = 30000;
const NEARLY_READ = 100; // A section with fewer pixels left on the screen has been read.
const MOST_BUTTONS = 9;
const SECTIONS = { best: "Best config", why: "Why", knobs: "Knobs", variants: "Variants", problems: "All problems" };
const LEFT_OUT = "This file has no room for the details of this variant. `tune serve` shows every one.";
const byId = (id) => document.getElementById(id);
const views = ["problem-view", "card-view", "variant-view"].map(byId);
let catalogue;
let turns = 0; // Only the latest call of `show` draws, so a slow answer never overwrites a later choice.

async function ask(route, options = { signal: AbortSignal.timeout(PATIENCE_MS) }) {
  if (CARRIED) return CARRIED[route];
  const response = await fetch(`view/${route}`, options).catch(() => {
    throw new Error("the service does not answer. Is `tune serve` still running?");
  });
  if (response.ok) return response.json();
  const isJson = response.headers.get("content-type") === "application/json";
  throw new Error(isJson ? (await response.json()).detail : response.statusText);
}

function say(id, text) {
  const node = byId(id);
  if (node.textContent !== text) Object.assign(node, { textContent: text, hidden: !text });
}

const addressOf = (place) => `#${new URLSearchParams(Object.entries(place).filter(([, value]) => value))}`;
const here = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
const cardOf = (problem) => catalogue.cards.find((card) => card.problems.some(([id]) => id === problem));

function go(place) {
  if (addressOf(place) === location.hash) scrollToSection();
  location.hash = addressOf(place);
}

// The section of the problem that is being read, so that another problem can be opened at the same place.
function reading() {
  const edge = document.querySelector("header").getBoundingClientRect().bottom + NEARLY_READ;
  const section = [...views[0].children].find((node) => node.getBoundingClientRect().bottom > edge);
  return scrollY ? (section?.dataset.anchor ?? "best") : null;
}

function scrollToSection() {
  const { section } = here();
  const target = section === "problems" ? byId("card-view") : [...document.querySelectorAll("main section")].find(
    (node) => node.dataset.anchor === section);
  if (target) target.scrollIntoView();
  else if (section) scrollTo(0, 0);
}

function offer(select, choices, chosen) {
  whenChanged(select, choices, () => select.replaceChildren(...choices.map(([value, name]) => new Option(name, value))));
  if (select.value !== chosen) select.value = chosen;
}

// Of the candidates, the problem that agrees with the shown one in the earliest parts.
function nearest(parts, candidates, shown) {
  return parts.reduce((left, { of_each }) => {
    const agreeing = left.filter((at) => of_each[at] === of_each[shown]);
    return agreeing.length ? agreeing : left;
  }, candidates)[0];
}

// Each part offers the values that the parts before it leave, so every choice is a stored problem.
function drawParts(row, { parts, problems }, problem) {
  const shown = problems.findIndex(([id]) => id === problem);
  let candidates = problems.map((_, at) => at);
  for (const { label, help, values, of_each, always } of parts) {
    const among = candidates;
    const offered = [...new Set(among.map((at) => of_each[at]))].sort((a, b) => a - b);
    const having = (value) => among.filter((at) => of_each[at] === value);
    const choose = (value) => go({ problem: problems[nearest(parts, having(value), shown)][0], section: reading() });
    candidates = having(of_each[shown]);
    if (offered.length < 2 && !always) continue;
    const group = Object.assign(add(row, "div", "", "part"), { role: "group", ariaLabel: label });
    add(group, "span", label).title = help;
    if (offered.length > MOST_BUTTONS) {
      const select = Object.assign(add(group, "select"), { ariaLabel: label, onchange: () => choose(+select.value) });
      offer(select, offered.map((value) => [value, values[value]]), `${of_each[shown]}`);
    } else {
      offered.forEach((value) => (button(group, values[value], () => choose(value)).ariaPressed = value === of_each[shown]));
    }
  }
}

function drawHeader(card, problem) {
  const choices = catalogue.cards.map(({ id, name }) => [id, name]);
  offer(byId("card"), card ? choices : [["", "Choose one"], ...choices], card?.id ?? "");
  byId("card").parentElement.hidden = !choices.length;
  say("banner", card?.banner ?? "");
  document.body.className = byId("banner").className = card?.kind ?? "";
  const focused = document.activeElement.closest(".part")?.ariaLabel;
  refill(byId("parts"), [card?.parts, problem], (row) => {
    if (card) drawParts(row, card, problem);
    [...row.children].find((part) => part.ariaLabel === focused)?.querySelector("select, [aria-pressed=true]").focus();
  });
  refill(byId("sections"), card && problem, (nav) => {
    for (const [section, name] of Object.entries(card ? SECTIONS : {})) {
      Object.assign(add(nav, "a", name), { href: addressOf({ problem, section }), onclick: () => go({ problem, section }) });
    }
  });
  const missing = `${card?.left_out} older problem(s) of this card and ${catalogue.left_out} other card(s)`;
  say("left-out", card?.left_out || catalogue.left_out ? `This file leaves out ${missing}. \`tune serve\` has all.` : "");
}

function notice(title, note) {
  const empty = { figures: [], tables: [], facts: [], remarks: [], commands: [], terms: {}, beside: 0 };
  return { sections: [{ ...empty, anchor: "notice", title, note }], variants: [] };
}

async function runModel(problem, variant, pressed) {
  Object.assign(pressed, { disabled: true, textContent: "Compiling and modelling…" });
  try {
    await ask(`model/${problem}/${variant}`, { method: "POST" });
    views.forEach((view) => (view.stamp = null));
    await show();
  } catch (error) {
    pressed.replaceWith(`The model could not be run: ${error.message}`);
  }
}

function actionsFor(view, problem) {
  const best = () => views[0].answer.variants[0][0];
  return {
    variant: (variant) => go({ problem: here().problem, variant }),
    problem: (other) => go({ problem: other, section: "best" }),
    showBest: () => go({ problem, variant: best() }),
    model: !CARRIED && ((pressed) => runModel(problem, view === views[0] ? best() : here().variant, pressed)),
  };
}

function clear(view) {
  [...view.children].forEach(discard);
  view.classList.remove("loading");
  Object.assign(view, { route: null, answer: null });
}

// What each view is to show for the address: a route, and the answer if none needs asking for.
function wanted(card, { problem, variant }) {
  if (!catalogue.cards.length) return [["empty", catalogue], [null], [null]];
  if (!card) return [["unknown", notice("No such problem", "These results lack the problem in the address. Choose a card.")], [null], [null]];
  return [[`problem/${problem}`], [`card/${card.id}`], [variant ? `problem/${problem}/${variant}` : null]];
}

async function answerFor(view, [route, known]) {
  if (!route || known) return known;
  if (view.route === route && view.stamp === catalogue.stamp) return view.answer;
  view.classList.toggle("loading", view.route !== route);
  if (!CARRIED) return ask(route);
  const listed = CARRIED[route.split("/", 2).join("/")].variants?.some(([id]) => route.endsWith(id));
  return CARRIED[route] ?? notice("Not in this file", listed ? LEFT_OUT : "The address names no variant in this file.");
}

// Draws what the address names. A view that cannot be had is emptied, so that old figures never pass for new ones.
async function show() {
  const turn = ++turns;
  if (!here().problem && catalogue.cards.length) history.replaceState(null, "", addressOf({ ...here(), problem: catalogue.cards[0].first }));
  const place = here();
  const card = cardOf(place.problem);
  const { stamp } = catalogue;
  const routes = wanted(card, place);
  drawHeader(card, place.problem);
  const answers = await Promise.allSettled(views.map((view, at) => answerFor(view, routes[at])));
  if (turn !== turns) return;
  byId("panel").hidden = !answers[2].value;
  document.body.style.minHeight = `${document.body.offsetHeight}px`; // Or the page would jump while it is redrawn.
  views.forEach((view, at) => {
    const [route] = routes[at];
    const { value: answer } = answers[at];
    if (view.route !== route) clear(view);
    if (!answer) return;
    if (answer !== view.answer) drawSections(view, answer.sections, actionsFor(view, place.problem));
    Object.assign(view, { route, stamp, answer }).classList.remove("loading");
  });
  document.body.style.minHeight = "";
  offer(byId("variant"), views[0].answer?.variants ?? [], place.variant ?? "");
  document.querySelectorAll("tr[data-link]").forEach((row) => {
    row.ariaCurrent = [place.problem, place.variant].includes(row.dataset.link) && !row.closest("[data-anchor=knobs]");
  });
  complain(answers.find(({ reason }) => reason)?.reason);
}

function complain(error) {
  say("trouble", error ? `The results cannot be read: ${error.message}` : "");
}

function announce(before, after) {
  for (const card of after.cards) {
    const old = before.cards.find(({ id }) => id === card.id);
    const at = card.problems.findIndex(([id]) => !old?.problems.some(([known]) => known === id));
    if (at < 0) continue;
    const line = add(byId("news"), "p", `${old ? `A new problem on` : "A new card:"} ${card.name}`);
    [...byId("news").children].filter((other) => other.card === card.id).forEach((other) => other.remove());
    Object.assign(line, { card: card.id });
    const link = add(line, "a", `Show ${card.names[at]}`);
    Object.assign(link, { href: addressOf({ problem: card.problems[at][0], section: "best" }), onclick: () => setTimeout(() => line.remove()) });
    button(line, "Dismiss", () => line.remove());
  }
}

async function poll() {
  try {
    const before = catalogue;
    const latest = await ask("cards");
    if (latest.stamp !== before?.stamp || !byId("trouble").hidden) {
      catalogue = latest;
      if (before?.cards.length) announce(before, latest);
      await show();
      if (!before) scrollToSection();
    }
  } catch (error) {
    complain(error);
  }
  if (!CARRIED) setTimeout(poll, POLL_MS);
}

// Another card is opened on the same problem, if it has it.
byId("card").onchange = ({ target }) => {
  const name = cardOf(here().problem)?.problems.find(([id]) => id === here().problem)[1];
  const card = catalogue.cards.find(({ id }) => id === target.value);
  if (card) go({ problem: card.problems.find(([, other]) => other === name)?.[0] ?? card.first, section: reading() });
};
byId("variant").onchange = ({ target }) => go({ problem: here().problem, variant: target.value });
byId("close").onclick = () => go({ problem: here().problem });
addEventListener("keydown", ({ key }) => key === "Escape" && here().variant && byId("close").click());
addEventListener("hashchange", () => catalogue && show().then(scrollToSection));
new ResizeObserver(([{ target }]) => document.documentElement.style.setProperty("--header", `${target.offsetHeight}px`))
  .observe(document.querySelector("header"));
poll();
