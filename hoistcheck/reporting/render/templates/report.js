"use strict";
const data = JSON.parse(document.getElementById("data").textContent);
const table = document.getElementById("candidates");
const rows = [...table.tBodies[0].rows];
const panel = document.getElementById("selection");
const search = document.getElementById("search");
const text = (number) => data.texts[number];
const candidateOf = (row) => data.candidates[row.dataset.candidate];

// Strings among the children become text nodes, so a name is never read as markup.
function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}
const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const haystacks = rows.map((row) =>
  [candidateOf(row).id, ...[...row.cells].map((cell) => cell.textContent)].join(" ").toLowerCase());

function filter() {
  const words = search.value.toLowerCase().split(/\s+/);
  rows.forEach((row, index) => { row.hidden = !words.every((word) => haystacks[index].includes(word)); });
  document.getElementById("count").value = `${rows.filter((row) => !row.hidden).length} of ${rows.length}`;
}

function sort(header) {
  const column = header.cellIndex;
  const numeric = header.classList.contains("n");
  const descending = header.ariaSort ? header.ariaSort === "ascending" : numeric;
  for (const other of header.parentElement.cells) other.removeAttribute("aria-sort");
  header.ariaSort = descending ? "descending" : "ascending";
  const collator = new Intl.Collator("en", { numeric: true });
  const compare = (a, b) =>
    numeric ? a.dataset.n - b.dataset.n : collator.compare(a.textContent, b.textContent);
  const ordered = [...rows].sort((a, b) => (descending ? -1 : 1) * compare(a.cells[column], b.cells[column]));
  for (const row of ordered) table.tBodies[0].append(row);
}

// Each step sits one level above its highest user, and the chain runs downwards.
function drawChain(steps) {
  const [boxWidth, boxHeight, gapX, gapY, letters] = [174, 38, 12, 30, 28];
  const depths = steps.map(() => 0);
  for (let index = steps.length - 1; index >= 0; index--) {
    for (const input of steps[index][3]) depths[input] = Math.max(depths[input], depths[index] + 1);
  }
  const levels = Math.max(...depths) + 1;
  const columns = steps.map(() => 0);
  const used = Array(levels).fill(0);
  const placed = new Set();
  const place = (index, least) => {
    if (placed.has(index)) return;
    placed.add(index);
    columns[index] = Math.max(least, used[depths[index]]);
    used[depths[index]] = columns[index] + 1;
    for (const input of steps[index][3]) place(input, columns[index]);
  };
  for (let index = steps.length - 1; index >= 0; index--) place(index, 0);
  const left = (index) => 2 + columns[index] * (boxWidth + gapX);
  const top = (index) => 2 + (levels - 1 - depths[index]) * (boxHeight + gapY);
  const clip = ([...line]) =>
    (line.length > letters ? [...line.slice(0, 12), "…", ...line.slice(13 - letters)] : line).join("");
  const edges = [];
  const boxes = steps.map(([label, type, size, inputs, root, cut, widens], index) => {
    const [x, y, middle] = [left(index), top(index), left(index) + boxWidth / 2];
    for (const input of inputs) {
      const [fromX, fromY] = [left(input) + boxWidth / 2, top(input) + boxHeight];
      edges.push(svg("path", { class: "edge", d: `M${fromX} ${fromY}C${fromX} ${y - 4} ${middle} ${y - 16} ${middle} ${y}` }));
    }
    const lines = [root ? text(label) : text(label).replace(/^linalg\.generic \((.*)\)$|^iree_\w+\./, "$1"), `${text(type)} · ${text(size)}`];
    const box = svg("g", { class: root ? "root" : widens ? "widens" : "step" },
      svg("title", {}, `${text(label)}\n${lines[1]}`),
      svg("rect", { x, y, width: boxWidth, height: boxHeight, rx: 5 }),
      ...lines.map((line, number) => svg("text", { x: middle, y: y + 16 + 14 * number }, clip(line))));
    const under = y + boxHeight + 9;
    if (cut) {
      box.append(svg("g", { class: "cut" },
        svg("line", { x1: x + 22, x2: x + boxWidth, y1: under, y2: under }),
        svg("text", { x, y: under + 4 }, "cut")));
    }
    return box;
  });
  const size = { width: Math.max(...used) * (boxWidth + gapX) - gapX + 4, height: levels * (boxHeight + gapY) - gapY + 4 };
  return html("div", { class: "scroll" }, svg("svg", size, ...edges, ...boxes));
}

function describe(weight, candidate) {
  return data.policies.flatMap((policy, build) => {
    const kept = data.rows[build][weight]?.map(text);
    const why = candidate?.why[build]?.map(text);
    const placement = why?.[0] ?? kept?.[3];
    if (!placement) return [];
    return html("p", {}, html("b", {}, text(policy)), " ", html("b", { class: `at-${placement}` }, placement),
      why ? ` ${why[1]}. ` : " ",
      html("br", {}), html("span", { class: "quiet" }, kept ? `Keeps ${kept[0]}: ${kept[1]}, growth ${kept[2]}.` : ""));
  });
}

function select(weight, row) {
  const candidate = row && candidateOf(row);
  for (const element of document.querySelectorAll(".chosen")) element.classList.remove("chosen");
  for (const element of document.querySelectorAll(`rect[data-weight="${weight}"]`)) element.classList.add("chosen");
  row?.classList.add("chosen");
  const legend = candidate?.steps.some((step) => step[5])
    ? "The cut follows the last compact value. Under inline, all below it runs in each call. Orange steps widen."
    : "No value on the way is more compact than the result, so there is no cut.";
  panel.replaceChildren(
    html("h3", { class: "name" }, text(data.names[weight])),
    ...describe(weight, candidate),
    candidate ? drawChain(candidate.steps) : "",
    html("p", { class: "legend" }, candidate ? `${legend} Id ${candidate.id}.` : "No candidate starts from this weight."));
}

function choose(target) {
  const row = target.closest("[data-candidate]");
  const header = target.closest("#candidates th");
  if (header) sort(header);
  if (row) select(candidateOf(row).weight, row);
  if (target.dataset.weight) {
    const weight = Number(target.dataset.weight);
    const own = rows.find((each) => candidateOf(each).weight === weight);
    if (own?.hidden) { search.value = ""; filter(); }
    select(weight, own);
    own?.scrollIntoView({ block: "nearest" });
    panel.scrollIntoView({ block: "nearest" });
  }
}

document.addEventListener("click", (event) => choose(event.target));
table.tBodies[0].addEventListener("keydown", (event) => { if (event.key === "Enter") choose(event.target); });
search.addEventListener("input", filter);
filter();
if (rows.length) select(candidateOf(rows[0]).weight, rows[0]);
