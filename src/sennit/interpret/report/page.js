"use strict";
// Whatever comes from `data` or the address enters the page as a text node, and never as markup.
const data = JSON.parse(document.getElementById("data").textContent);
const { figures, firings, histograms, logits, nearest, noun, pictures, text } = data;
const UNITS_A_PAGE = 100;
const BINS_A_DECADE = Math.max(2, Math.min(4, Math.floor(20 / Math.log10(figures.rows)))); // So that their labels fit.
const DEAD = -1;
const TOP = 100;

const byId = (id) => document.getElementById(id);
const whole = (number) => number.toLocaleString("en");
const short = (number) => (Math.abs(number) < 999.5 ? number.toPrecision(3) : whole(Math.round(number)));
const share = (part) => `${(100 * part).toLocaleString("en", { maximumSignificantDigits: part < 0.1 ? 2 : 3 })}%`;
const counted = (number, name) => `${whole(number)} ${name}${number === 1 ? "" : "s"}`;
const range = (count) => [...Array(count).keys()];

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children);
  return node;
}
const note = (...children) => element("span", "note", ...children);
const heading = (title, remark = "") => element("h3", "", title, note(remark));
const withId = (id, node) => Object.assign(node, { id });

// Tokens

const SIGNS = { "\n": "↵", "\t": "⇥" };
const escaped = (character) => SIGNS[character] ?? `\\u${character.codePointAt(0).toString(16).padStart(4, "0")}`;
// These would be invisible, or would garble their neighbours. Running text keeps its joiners, which shape its letters.
const visible = (string) => string.replace(/(?![\u200c\u200d])[\p{Cc}\p{Cf}\p{Cs}\p{Zl}\p{Zp}]/gu, escaped);
const spelled = (token) => visible(token).replace(/(?! )[\p{Z}\p{Default_Ignorable_Code_Point}]/gu, escaped) || "∅";

function chip(token) {
  const parts = spelled(token).replace(/^\p{M}/u, "◌$&").split(/( )/);
  return element("bdi", "chip", ...parts.map((part) => (part === " " ? element("span", "space", "␣") : part)));
}

// The examples of all units lie end to end.
const firstExample = [0];
data.counts.forEach((count, unit) => firstExample.push(firstExample[unit] + count));
function examplesOf(unit, percentile) {
  const examples = [];
  for (let example = firstExample[unit]; example < firstExample[unit + 1]; example++) {
    if (data.percentiles[example] === percentile) examples.push(example);
  }
  return examples;
}
const peak = (unit) => (data.counts[unit] ? data.values[firstExample[unit]] : 0);
const tokenOf = (example) => text.tokens[text.places[example]];
const beginnings = new Set(text?.beginnings);

function topTokens(unit) {
  if (!firings[unit]) return note("never fires");
  const tokens = new Set(text ? examplesOf(unit, TOP).map(tokenOf) : []);
  return element("span", "chips", ...[...tokens].slice(0, 5).map((token) => chip(text.vocabulary[token])));
}

// The figures, and how often units fire

function showFigures() {
  document.title = byId("title").textContent = `Features of ${visible(data.model)}`;
  const measured = `${counted(firings.length, "unit")}, measured on ${counted(figures.rows, noun)}`;
  const outliers = figures.outliers ? ` Left out as outliers: ${counted(figures.outliers, `more ${noun}`)}.` : "";
  const padding = figures.padding ? ` Left out as padding: ${counted(figures.padding, `more ${noun}`)}.` : "";
  byId("subtitle").textContent = `${measured} of ${visible(data.data)}.${outliers}${padding}`;
  const some = (part, verb) => {
    const count = Math.round(part * firings.length);
    return `${whole(count)} of ${counted(firings.length, "unit")} ${verb}${count === 1 ? "s" : ""}`;
  };
  const explained = figures.variance_explained;
  const alwaysOn = `${some(figures.always_on_fraction, "fire")} on over ${share(data.always_on)} of ${noun}s`;
  const tiles = [
    explained === null
      ? ["Variance explained", "none", `All the ${noun}s are equal`]
      : ["Variance explained", `${(100 * explained).toFixed(1)}%`, "100% is a perfect reconstruction"],
    ["L0", figures.l0.toFixed(1), `units fire on the average ${noun}`],
    ["Dead units", share(figures.dead_fraction), some(figures.dead_fraction, "never fire")],
    ["Always on", share(figures.always_on_fraction), alwaysOn],
  ];
  for (const [name, figure, caption] of tiles) {
    const parts = [element("dt", "", name), element("dd", "figure", figure), element("dd", "note", caption)];
    byId("figures").append(element("div", "card", ...parts));
  }
}

// Bin 0 ends at every row, and each further one lies lower by the same factor.
const binOf = (count) => (count ? Math.floor(BINS_A_DECADE * Math.log10(figures.rows / count) + 1e-9) : DEAD);
const upperEdge = (bin) => 10 ** (-bin / BINS_A_DECADE);
const BINS = [DEAD, ...range(binOf(1) + 1).reverse()];
const unitsOfBin = (bin) =>
  bin === DEAD
    ? "Units that never fire"
    : `Units that fire on ${share(upperEdge(bin + 1))} to ${share(upperEdge(bin))} of ${noun}s`;
const barHeight = (count, tallest) => (count ? `max(2px, ${(100 * count) / tallest}%)` : "0");

function showHistogram() {
  const counts = new Map(BINS.map((bin) => [bin, 0]));
  for (const bin of firings.map(binOf)) counts.set(bin, counts.get(bin) + 1);
  const tallest = Math.max(...counts.values());
  for (const [bin, count] of counts) {
    const bar = element("span", "bar", element("span", "count", count || bin === DEAD ? whole(count) : ""));
    bar.style.height = barHeight(count, tallest);
    const button = element("button", bin === DEAD ? "bin dead" : "bin", bar);
    if (bin === DEAD) button.append(element("span", "tick", "never"));
    else if (bin % BINS_A_DECADE === 0) button.append(element("span", "tick", share(upperEdge(bin))));
    button.title = button.ariaLabel = `${unitsOfBin(bin)}: ${whole(count)}`;
    button.disabled = !count;
    button.onclick = () => go({ bin: state.bin === bin ? null : bin });
    byId("histogram").append(button);
  }
}

// The list of units

const ORDERS = {
  strongest: (a, b) => Math.abs(peak(b)) - Math.abs(peak(a)),
  commonest: (a, b) => firings[b] - firings[a],
  rarest: (a, b) => (firings[a] || figures.rows + 1) - (firings[b] || figures.rows + 1),
  number: (a, b) => a - b,
};
// The ways in which a unit can answer a search, best first.
const MATCHES = [
  "The unit of that number",
  "Peak on exactly that token",
  "Peak on it, apart from spaces",
  "Peak on it, apart from case",
  "Have it among their top examples",
  "Have it within a longer token",
];
const [NUMBER, EXACT, SPACED, CASED, AMONG, WITHIN] = MATCHES.keys();
const bare = (token) => token.trim() || token;
let spellings;

function matcher(search) {
  const typed = spelled(search.replaceAll("␣", " "));
  const queries = [...new Set([typed, typed.replaceAll("\\n", SIGNS["\n"]).replaceAll("\\t", SIGNS["\t"])])];
  const fit = (token, query) => {
    if (token === query) return EXACT;
    if (bare(token) === bare(query)) return SPACED;
    if (bare(token).toLowerCase() === bare(query).toLowerCase()) return CASED;
    return token.toLowerCase().includes(query.toLowerCase()) ? WITHIN : Infinity;
  };
  spellings ??= text?.vocabulary.map(spelled);
  const fits = spellings?.map((token) => Math.min(...queries.map((query) => fit(token, query))));
  return (unit) => {
    if (String(unit) === search.trim()) return NUMBER;
    const own = text ? examplesOf(unit, TOP).map((example) => fits[tokenOf(example)]) : [];
    return own[0] <= CASED ? own[0] : Math.max(AMONG, Math.min(...own));
  };
}

let lastListing;

// The units that a state lists, in order, and how each answers the search.
function listing({ search, bin, order }) {
  const key = JSON.stringify([search, bin, order]);
  if (lastListing?.key !== key) {
    const matches = range(firings.length).map(search ? matcher(search) : () => 0);
    const units = range(firings.length)
      .filter((unit) => matches[unit] < Infinity && (bin === null || binOf(firings[unit]) === bin))
      .sort((a, b) => matches[a] - matches[b] || ORDERS[order](a, b));
    lastListing = { key, units, matches };
  }
  return lastListing;
}

function unitButton(unit, ...numbers) {
  const cells = numbers.map((number) => element("span", "", number));
  const button = element("button", "unit", element("span", "", unit), topTokens(unit), ...cells);
  button.onclick = () => {
    go({ unit });
    reveal();
  };
  return button;
}

function noMatch() {
  const among = state.bin === null ? "" : ` among the ${unitsOfBin(state.bin).toLowerCase()}`;
  return state.search ? `No unit matches “${visible(state.search)}”${among}.` : `There is no unit${among}.`;
}

function showList() {
  const [list, { units, matches }] = [byId("units"), listing(state)];
  const hadFocus = list.contains(document.activeElement);
  const first = Math.floor(Math.max(0, units.indexOf(state.unit)) / UNITS_A_PAGE) * UNITS_A_PAGE;
  const shown = units.slice(first, first + UNITS_A_PAGE);
  const lines = shown.flatMap((unit, index) => {
    const button = unitButton(unit, share(firings[unit] / figures.rows), short(peak(unit)));
    button.ariaCurrent = unit === state.unit;
    button.tabIndex = (shown.includes(state.unit) ? unit === state.unit : index === 0) ? 0 : -1;
    const opensGroup = state.search && matches[unit] !== matches[shown[index - 1]];
    return opensGroup ? [element("p", "note", MATCHES[matches[unit]]), button] : [button];
  });
  list.replaceChildren(...(shown.length ? lines : [element("p", "", noMatch())]));
  const current = list.querySelector('[aria-current="true"]');
  const [top, height] = [current?.offsetTop ?? 0, current?.offsetHeight ?? 0];
  list.scrollTop = Math.min(top - height, Math.max(list.scrollTop, top + height - list.clientHeight));
  if (hadFocus) current?.focus({ preventScroll: true });
  const pages = `${whole(first + 1)} to ${whole(first + shown.length)} of ${whole(units.length)}`;
  byId("page").textContent = shown.length ? pages : "";
  for (const [id, position] of [["previous", first - UNITS_A_PAGE], ["next", first + UNITS_A_PAGE]]) {
    byId(id).disabled = units[position] === undefined;
    byId(id).onclick = () => go({ unit: units[position] });
  }
}

// One unit

const PLACE = !data.sequences ? "Row" : pictures ? "Picture" : "Sequence, position";

function placeOf(example) {
  const [row, sequence, position] = [data.rows, data.sequences, data.positions].map((all) => all?.[example]);
  const place = element("span", "place", !data.sequences ? row : pictures ? sequence : `${sequence}, ${position}`);
  place.title = `Row ${row}, counting from 0`;
  return place;
}

// A token, in as much of the text around it as its own sequence has.
function inContext(example, strength) {
  const place = text.places[example];
  let [start, stop] = [place, place + 1];
  while (place - start < text.context && !beginnings.has(start)) start--;
  while (stop - place <= text.context && stop < text.tokens.length && !beginnings.has(stop)) stop++;
  const join = (from, to) => visible(text.tokens.slice(from, to).map((token) => text.vocabulary[token]).join(""));
  const token = spelled(text.vocabulary[tokenOf(example)]);
  const mark = element("mark", "", token.trim() ? token : token.replaceAll(" ", "␣"));
  mark.style.background = `rgb(var(--glow) / ${0.2 + 0.65 * strength})`;
  return element("span", "text", join(start, place), mark, join(place + 1, stop));
}

function exampleLine(example, strength) {
  const content = text ? inContext(example, strength) : element("span", "text strength");
  if (!text) content.style.width = `${100 * strength}%`;
  return element("div", "example", element("span", "value", short(data.values[example])), content, placeOf(example));
}

function examplePicture(example) {
  const { jpeg, grid: [down, across], first_patch } = pictures[data.sequences[example]];
  const image = Object.assign(new Image(), { src: `data:image/jpeg;base64,${jpeg}` });
  image.alt = `Picture ${data.sequences[example]}`;
  const frame = element("div", "picture", image);
  const caption = element("figcaption", "", element("span", "value", short(data.values[example])), placeOf(example));
  const patch = data.positions[example] - first_patch;
  if (patch < 0) caption.append(note("Whole picture"));
  else {
    const [top, left] = [Math.floor(patch / across) / down, (patch % across) / across];
    const box = frame.appendChild(element("span", "patch"));
    const sides = { top, left, height: 1 / down, width: 1 / across };
    for (const [side, part] of Object.entries(sides)) box.style[side] = `${100 * part}%`;
  }
  return element("figure", "", frame, caption);
}

function exampleGroups(unit) {
  const percentiles = new Set(data.percentiles.slice(firstExample[unit], firstExample[unit + 1]));
  return [...percentiles].map((percentile) => {
    const examples = examplesOf(unit, percentile);
    const title = percentile === TOP ? heading("Top examples", PLACE) : heading(`Near the ${percentile}th percentile`);
    const shown = pictures
      ? [element("div", "gallery", ...examples.map(examplePicture))]
      : examples.map((example) => exampleLine(example, Math.abs(data.values[example] / peak(unit))));
    return element("section", "", title, ...shown);
  });
}

function activationsPanel(unit) {
  const counts = histograms.counts[unit];
  const edge = (bin) => (bin - histograms.negative[unit]) * histograms.widths[unit];
  const label = (bin) => (edge(bin) ? short(edge(bin)) : "0");
  const bars = counts.map((count, bin) => {
    const bar = element("span", "bar");
    bar.style.height = barHeight(count, Math.max(...counts));
    bar.title = `${counted(count, noun)} from ${label(bin)} to ${label(bin + 1)}`;
    return bar;
  });
  const axis = element("div", "axis", ...[0, counts.length / 2, counts.length].map((bin) => note(label(bin))));
  return [heading("Activations", "when it fires"), withId("activations", element("div", "", ...bars)), axis];
}

function logitsPanel(unit) {
  const column = (id, title, sign) => {
    const { tokens, effects } = logits[id];
    const lines = range(tokens[unit].length)
      .filter((rank) => sign * effects[unit][rank] > 0)
      .map((rank) => [chip(logits.vocabulary[tokens[unit][rank]]), note(short(effects[unit][rank]))])
      .map((cells) => element("div", "logit", ...cells));
    return withId(id, element("div", "", note(title), ...lines));
  };
  const columns = element("div", "logits", column("raises", "Raises", 1), column("lowers", "Lowers", -1));
  return [heading("Logits", "Direct effect, less its mean"), columns];
}

function nearestPanel(unit) {
  const buttons = nearest.units[unit].map((other, rank) => unitButton(other, nearest.cosines[unit][rank].toFixed(2)));
  return [heading("Nearest units", "Cosine"), withId("nearest", element("div", "", ...buttons))];
}

function showUnit() {
  const { unit } = state;
  const missing = `There is no unit ${visible(String(unit))}. Units are numbered from 0 to ${firings.length - 1}.`;
  const isUnanswered = state.search && !listing(state).units.length;
  const message = isUnanswered ? noMatch() : Number.isInteger(unit) ? "" : missing;
  byId("message").textContent = message;
  byId("result").hidden = Boolean(message);
  if (message) return;
  const fires = `fires on ${counted(firings[unit], noun)}, or ${share(firings[unit] / figures.rows)}`;
  byId("unit").replaceChildren(`Unit ${unit} `, note(firings[unit] ? fires : "never fires"));
  const hint = "To see each row's text, run sennit features with --tokens.";
  const remark = text || pictures ? [] : [element("p", "note", hint)];
  const none = element("p", "note", `It has no examples among these ${noun}s.`);
  byId("examples").replaceChildren(...(firings[unit] ? [...exampleGroups(unit), ...remark] : [none]));
  byId("panels").replaceChildren(
    ...(firings[unit] ? activationsPanel(unit) : []),
    ...(logits ? logitsPanel(unit) : []),
    ...(nearest.units[unit].length ? nearestPanel(unit) : []),
  );
}

function reveal() {
  const { top } = byId("detail").getBoundingClientRect();
  if (top < 0 || top > innerHeight - 240) byId("detail").scrollIntoView();
}

// The address holds the whole state, as in #42?search=the&bin=3&order=rarest, so Back and a link restore it.

const USUAL = { search: "", bin: null, order: "strongest" };
let state;

function stateInAddress() {
  const [, name, query] = location.hash.match(/^#?([^?]*)\??(.*)/s);
  const options = new URLSearchParams(query);
  const filters = {
    search: options.get("search") ?? USUAL.search,
    bin: BINS.find((bin) => String(bin) === options.get("bin")) ?? USUAL.bin,
    order: Object.keys(ORDERS).find((order) => order === options.get("order")) ?? USUAL.order,
  };
  // A name that is no unit's stays a string.
  const unit = /^\d+$/.test(name) && Number(name) < firings.length ? Number(name) : name;
  return { ...filters, unit: name ? unit : (listing(filters).units[0] ?? 0) };
}

function writeAddress(isNewEntry) {
  const changed = Object.keys(USUAL).filter((name) => state[name] !== USUAL[name]);
  const query = String(new URLSearchParams(changed.map((name) => [name, state[name]])));
  const hash = `#${state.unit}${query && "?"}${query}`;
  if (hash !== location.hash) history[isNewEntry ? "pushState" : "replaceState"](null, "", hash);
}

function show(changes) {
  state = { ...state, ...changes };
  if (byId("search").value !== state.search) byId("search").value = state.search;
  byId("order").value = state.order;
  byId("filter").hidden = state.bin === null;
  byId("filtered").textContent = state.bin === null ? "" : unitsOfBin(state.bin);
  BINS.forEach((bin, index) => (byId("histogram").children[index].ariaPressed = bin === state.bin));
  showList();
  showUnit();
}

function go(changes, isNewEntry = true) {
  show(changes);
  writeAddress(isNewEntry);
}

function followAddress() {
  show(stateInAddress());
  if (location.hash) reveal();
}

// A new search or order opens its first unit. Undoing a search keeps the unit.
const firstOf = (changes) => ({ ...changes, unit: listing({ ...state, ...changes }).units[0] ?? state.unit });
byId("search").oninput = ({ target: { value: search } }) =>
  go(search ? firstOf({ search }) : { search }, !search || !state.search);
byId("order").onchange = ({ target: { value: order } }) => go(firstOf({ order }));
byId("clear").onclick = () => go({ bin: null });

const STEPS = { ArrowDown: 1, ArrowUp: -1 };
document.onkeydown = (event) => {
  const isModified = event.altKey || event.ctrlKey || event.metaKey || event.shiftKey;
  if (!STEPS[event.key] || isModified || event.isComposing || event.target === byId("order")) return;
  event.preventDefault();
  const { units } = listing(state);
  const unit = units[Math.max(0, units.indexOf(state.unit) + STEPS[event.key])];
  if (unit === undefined) return;
  // A key that is held makes one entry in the history, since browsers limit how often that may change.
  if (event.repeat) show({ unit });
  else go({ unit });
  if (event.target !== byId("search")) reveal();
};
document.onkeyup = (event) => STEPS[event.key] && writeAddress(false);

byId("search").placeholder = text ? "Find a token or a unit" : "Find a unit by number";
byId("found").textContent = text ? "Top tokens" : "";
history.scrollRestoration = "manual";
window.onhashchange = followAddress;
showFigures();
showHistogram();
followAddress();
