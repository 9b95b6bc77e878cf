"use strict";
// Whatever comes from `data` enters the page as a text node, and never as markup.
const data = JSON.parse(document.getElementById("data").textContent);
const { figures, firings, text } = data;
const UNITS_A_PAGE = 100;
const BINS_A_DECADE = Math.max(2, Math.min(4, Math.floor(20 / Math.log10(figures.rows)))); // So that their labels fit.
const DEAD = -1;

const byId = (id) => document.getElementById(id);
const whole = (number) => number.toLocaleString("en");
const short = (number) => (Math.abs(number) < 1000 ? number.toPrecision(3) : whole(Math.round(number)));
const share = (part) => `${(100 * part).toLocaleString("en", { maximumSignificantDigits: part < 0.1 ? 2 : 3 })}%`;
const counted = (number, noun) => `${whole(number)} ${noun}${number === 1 ? "" : "s"}`;

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children);
  return node;
}

// Line breaks, controls and the marks that reverse text would be invisible, or would garble their neighbours.
function visible(token) {
  const sign = { "\n": "↵", "\t": "⇥" };
  const escaped = (character) => sign[character] ?? `\\u${character.charCodeAt(0).toString(16).padStart(4, "0")}`;
  return token.replace(/[\p{Cc}\p{Cs}\u2028-\u202e\u2066-\u2069]/gu, escaped);
}
const alone = (token) => (token.trim() ? visible(token) : visible(token).replaceAll(" ", "␣") || "∅");

// The examples of all units lie end to end.
const firstExample = [0];
data.counts.forEach((count, unit) => firstExample.push(firstExample[unit] + count));
const examplesOf = (unit) => Array.from({ length: data.counts[unit] }, (_, rank) => firstExample[unit] + rank);
const peak = (unit) => (data.counts[unit] ? data.values[firstExample[unit]] : 0);
const tokenAt = (place) => text.vocabulary[text.tokens[place]];
const beginnings = new Set(text?.beginnings);

// Bin 0 ends at every row, and each further one lies lower by the same factor.
const binOf = (count) => (count ? Math.floor(BINS_A_DECADE * Math.log10(figures.rows / count) + 1e-9) : DEAD);
const upperEdge = (bin) => 10 ** (-bin / BINS_A_DECADE);

const state = { units: [], page: 0, unit: 0, bin: null };

function showFigures() {
  document.title = byId("title").textContent = `Features of ${visible(data.model)}`;
  const outliers = figures.outliers ? ` Left out as outliers: ${counted(figures.outliers, "more row")}.` : "";
  const measured = `${counted(firings.length, "unit")}, measured on ${counted(figures.rows, "row")}`;
  byId("subtitle").textContent = `${measured} of ${visible(data.data)}.${outliers}`;
  const explained = figures.variance_explained;
  const units = (part) => whole(Math.round(part * firings.length));
  const alwaysOn = `${units(figures.always_on_fraction)} in over ${share(data.always_on)} of rows`;
  const tiles = [
    ["Variance explained", explained === null ? "none" : `${(100 * explained).toFixed(1)}%`, "about these rows' mean"],
    ["Active units (L0)", figures.active_units.toFixed(1), "in the average row"],
    ["Dead units", share(figures.dead_fraction), `${units(figures.dead_fraction)} in no row`],
    ["Always on", share(figures.always_on_fraction), alwaysOn],
  ];
  for (const [name, figure, note] of tiles) {
    const parts = [element("dt", "", name), element("dd", "figure", figure), element("dd", "note", note)];
    byId("figures").append(element("div", "card", ...parts));
  }
}

function showHistogram() {
  const counts = new Map([[DEAD, 0]]);
  for (let bin = binOf(1); bin >= 0; bin--) counts.set(bin, 0);
  for (const bin of firings.map(binOf)) counts.set(bin, counts.get(bin) + 1);
  const tallest = Math.max(...counts.values());
  for (const [bin, count] of counts) {
    const bar = element("span", "bar", element("span", "count", count || bin === DEAD ? whole(count) : ""));
    bar.style.height = count ? `max(2px, ${(100 * count) / tallest}%)` : "0";
    const button = element("button", bin === DEAD ? "bin dead" : "bin", bar);
    if (bin === DEAD) button.append(element("span", "tick", "never"));
    else if (bin % BINS_A_DECADE === 0) button.append(element("span", "tick", share(upperEdge(bin))));
    const range = bin === DEAD ? "none" : `${share(upperEdge(bin + 1))} to ${share(upperEdge(bin))}`;
    button.title = button.ariaLabel = `${counted(count, "unit")} on ${range} of the rows`;
    button.disabled = !count;
    button.onclick = () => {
      state.bin = state.bin === bin ? null : bin;
      for (const other of byId("histogram").children) other.ariaPressed = other === button && state.bin !== null;
      findUnits();
    };
    byId("histogram").append(button);
  }
}

const ORDERS = {
  strongest: (a, b) => Math.abs(peak(b)) - Math.abs(peak(a)),
  commonest: (a, b) => firings[b] - firings[a],
  rarest: (a, b) => (firings[a] || figures.rows + 1) - (firings[b] || figures.rows + 1),
  number: (a, b) => a - b,
};

let searchable;

// How well each unit answers a search: its number best of all, and then by its examples' top tokens.
function matches(query) {
  const fit = (token) => (token.trim() === query ? 1 : token.includes(query) ? 0.001 : 0);
  searchable ??= text?.vocabulary.map((token) => visible(token).toLowerCase());
  const fits = searchable?.map(fit);
  return firings.map((_, unit) => {
    if (String(unit) === query) return 1000;
    return text ? examplesOf(unit).reduce((sum, example) => sum + fits[text.tokens[text.places[example]]], 0) : 0;
  });
}

function findUnits(wanted) {
  const query = byId("search").value.trim().toLowerCase();
  const scores = query ? matches(query) : firings.map(() => 1);
  const order = ORDERS[byId("order").value];
  state.units = [...firings.keys()]
    .filter((unit) => scores[unit] && (state.bin === null || binOf(firings[unit]) === state.bin))
    .sort((a, b) => Math.floor(scores[b]) - Math.floor(scores[a]) || order(a, b));
  choose(Math.max(0, state.units.indexOf(wanted)));
}

function choose(position) {
  state.page = Math.floor(position / UNITS_A_PAGE);
  state.unit = state.units[position] ?? state.unit;
  history.replaceState(null, "", `#${state.unit}`);
  showUnits();
  showUnit();
}

function topTokens(unit) {
  const totals = new Map();
  for (const example of text ? examplesOf(unit) : []) {
    const token = tokenAt(text.places[example]);
    const word = token.trim() || token;
    totals.set(word, (totals.get(word) ?? 0) + Math.abs(data.values[example]));
  }
  return [...totals.keys()].sort((a, b) => totals.get(b) - totals.get(a)).slice(0, 5);
}

function showUnits() {
  const list = byId("units");
  const hadFocus = list.contains(document.activeElement);
  const first = state.page * UNITS_A_PAGE;
  const shown = state.units.slice(first, first + UNITS_A_PAGE);
  const buttons = shown.map((unit, index) => {
    const chips = topTokens(unit).map((token) => element("bdi", "chip", alone(token)));
    const numbers = [share(firings[unit] / figures.rows), short(peak(unit))].map((cell) => element("span", "", cell));
    const button = element("button", "unit", element("span", "", unit), element("span", "chips", ...chips), ...numbers);
    button.ariaCurrent = unit === state.unit;
    button.tabIndex = unit === state.unit ? 0 : -1;
    button.onclick = () => choose(first + index);
    return button;
  });
  list.replaceChildren(...buttons);
  const current = buttons[shown.indexOf(state.unit)];
  if (current) {
    const top = current.offsetTop - buttons[0].offsetTop;
    list.scrollTop = Math.min(top, Math.max(list.scrollTop, top + current.offsetHeight - list.clientHeight));
    if (hadFocus) current.focus({ preventScroll: true });
  }
  const range = `${whole(first + 1)} to ${whole(first + shown.length)} of ${whole(state.units.length)}`;
  byId("page").textContent = shown.length ? range : "No unit matches";
  byId("previous").disabled = first === 0;
  byId("next").disabled = first + UNITS_A_PAGE >= state.units.length;
}

// The text before and after a place, as far as its own sequence goes.
function around(place) {
  let [start, stop] = [place, place + 1];
  while (place - start < text.context && !beginnings.has(start)) start--;
  while (stop - place <= text.context && stop < text.tokens.length && !beginnings.has(stop)) stop++;
  const join = (from, to) => visible(text.tokens.slice(from, to).map((token) => text.vocabulary[token]).join(""));
  return [join(start, place), join(place + 1, stop)];
}

function contextCells(example, strength) {
  if (!text) {
    const bar = element("span", "strength");
    bar.style.width = `${100 * strength}%`;
    return [Object.assign(element("td", "", bar), { colSpan: 2 })];
  }
  const [before, after] = around(text.places[example]);
  const token = tokenAt(text.places[example]);
  const mark = element("mark", "", alone(token));
  mark.style.background = `rgb(var(--glow) / ${0.15 + 0.7 * strength})`;
  const cells = [
    element("td", "", element("div", "before", element("span", "", before))),
    element("td", "", element("div", "after", mark, element("span", "", after))),
  ];
  for (const cell of cells) cell.title = before + visible(token) + after;
  return cells;
}

function placeOf(row) {
  const length = data.sequence_length;
  return length > 1 ? `${Math.floor(row / length)}, ${row % length}` : String(row);
}

function showUnit() {
  const unit = state.unit;
  const fires = `fires on ${counted(firings[unit], "row")}, or ${share(firings[unit] / figures.rows)}`;
  byId("unit").replaceChildren(`Unit ${unit} `, element("span", "note", firings[unit] ? fires : "fires on no row"));
  const lines = examplesOf(unit).map((example) => {
    const value = data.values[example];
    const place = element("td", "place", placeOf(data.rows[example]));
    place.title = `Row ${data.rows[example]}, counting from 0`;
    const context = contextCells(example, Math.abs(value / peak(unit)));
    return element("tr", "", element("td", "value", short(value)), ...context, place);
  });
  byId("examples").replaceChildren(...lines);
}

function followAddress() {
  byId("search").value = "";
  state.bin = null;
  for (const button of byId("histogram").children) button.ariaPressed = false;
  findUnits(location.hash ? Number(location.hash.slice(1)) : undefined);
}

byId("search").placeholder = text ? "Find a token or a unit's number" : "Find a unit's number";
byId("found").textContent = text ? "Top tokens" : "";
byId("context").textContent = text ? "Top examples, in their context" : "Top examples";
byId("place").textContent = data.sequence_length > 1 ? "Sequence, position" : "Row";
byId("remark").textContent = text ? "" : "To see each row's text, run sennit features with --tokens.";
byId("search").oninput = byId("order").onchange = () => findUnits();
byId("previous").onclick = () => choose((state.page - 1) * UNITS_A_PAGE);
byId("next").onclick = () => choose((state.page + 1) * UNITS_A_PAGE);
byId("units").onkeydown = byId("search").onkeydown = (event) => {
  const position = state.units.indexOf(state.unit) + { ArrowDown: 1, ArrowUp: -1 }[event.key];
  if (position >= 0 && position < state.units.length) {
    event.preventDefault();
    choose(position);
  }
};
window.onhashchange = followAddress;
showFigures();
showHistogram();
followAddress();
