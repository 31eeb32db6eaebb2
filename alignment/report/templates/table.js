"use strict";
// The tensor table. Only one page of rows is ever in the document, and all text goes in as text.
const PAGE = 25;
const FILTERS = ["words", "status", "phase", "step"];
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const headers = [...document.querySelectorAll("#tensors th")];

const rows = data.rows.map(([step, micro, ...places]) => {
  const [kind, name, native, status, l2, max, limit, remark] = places.map((place) => data.texts[place]);
  const phase = data.phases[kind];
  const text = [name, native, kind, phase, status, remark].join(" ").toLowerCase();
  return { step, micro, phase, kind, name, native, status, l2, max, limit, remark, text };
});

// As in the chart: NaN, and a failure with no distance to show, count as the largest.
const size = (figure) => (figure && Number.isFinite(Number(figure)) ? Number(figure) : Number.MAX_VALUE);
const byNumber = (value) => (a, b) => value(a) - value(b);
const collator = new Intl.Collator("en", { numeric: true });
const byText = (column) => (a, b) => collator.compare(a[column], b[column]);
const COLUMNS = {
  step: { style: "n", order: byNumber((row) => row.step) },
  micro: { style: "n", order: byNumber((row) => row.micro ?? -1) },
  kind: { style: "whole", order: byText("kind") },
  name: { style: "name title", order: byText("name") },
  status: { style: "standing", order: byNumber((row) => data.severity[row.status]), worstFirst: true },
  l2: { style: "n", order: byNumber((row) => size(row.l2)), worstFirst: true },
  max: { style: "n", order: byNumber((row) => size(row.max)), worstFirst: true },
  limit: { style: "n muted", order: byNumber((row) => Number(row.limit)), worstFirst: true },
  remark: { style: "muted", order: byText("remark") },
};

// All that the table shows follows from this. It is kept in the browser's history, so Back and Forward restore it.
const opensOn = rows.some((row) => row.status === "diverged") ? "diverged" : "";
let view = { words: "", status: opensOn, phase: "", step: "", column: "", direction: 0, first: 0 };
let matching = rows;

function select() {
  const tests = view.words.toLowerCase().split(/\s+/).filter(Boolean).map((word) =>
    word.length > 1 && word[0] === "-" ? (row) => !row.text.includes(word.slice(1)) : (row) => row.text.includes(word));
  for (const key of ["status", "phase"]) if (view[key]) tests.push((row) => row[key] === view[key]);
  if (view.step) tests.push((row) => row.step === Number(view.step));
  matching = rows.filter((row) => tests.every((test) => test(row)));
  if (view.direction) matching.sort((a, b) => view.direction * COLUMNS[view.column].order(a, b));
}

// A narrow screen then breaks a long name between its parts, and not inside one.
function breakable(tag, name) {
  const element = document.createElement(tag);
  for (const part of name.split(/(?<=\.)(?=\w{3})/)) element.append(part, document.createElement("wbr"));
  return element;
}

function addRow(row) {
  const line = byId("rows").insertRow();
  for (const header of headers) {
    const { column } = header.dataset;
    const cell = Object.assign(line.insertCell(), { textContent: row[column] ?? "", className: COLUMNS[column].style });
    cell.dataset.label = header.textContent;
    if (column === "status") cell.classList.add(row.status);
    if (column === "name") cell.replaceChildren(breakable("span", row.name), breakable("small", row.native));
  }
}

function draw() {
  const page = matching.slice(view.first, view.first + PAGE);
  byId("rows").replaceChildren();
  page.forEach(addRow);
  const [from, to, of] = [view.first + 1, view.first + page.length, matching.length].map((n) => n.toLocaleString("en"));
  const none = view.status ? `No ${view.status} tensor matches; try "any status"` : "No tensor matches";
  byId("shown").textContent = page.length ? `${from}–${to} of ${of}` : none;
  // Not `disabled`, which would take the keyboard's focus away on the last page.
  byId("previous").setAttribute("aria-disabled", view.first === 0);
  byId("next").setAttribute("aria-disabled", view.first + PAGE >= matching.length);
  for (const header of headers) {
    const direction = header.dataset.column === view.column ? view.direction : 0;
    header.setAttribute("aria-sort", ["descending", "none", "ascending"][direction + 1]);
  }
}

function change(values) {
  Object.assign(view, { first: 0 }, values);
  if (!("first" in values)) select();
  draw();
  history.replaceState(view, "");
}

function restore() {
  view = history.state ?? view;
  for (const id of FILTERS) byId(id).value = view[id];
  select();
  change({ first: view.first });
}

// One press sorts, a second reverses, and a third goes back to the order of execution.
function sortBy(column) {
  const usual = COLUMNS[column].worstFirst ? -1 : 1;
  const now = view.column === column ? view.direction : 0;
  change({ column, direction: now === 0 ? usual : now === usual ? -usual : 0 });
}

function turnPage(by) {
  const first = view.first + by;
  if (first >= 0 && first < matching.length) change({ first });
}

// A status among the words would find nothing while the list beside them holds another.
function setWords(words) {
  if (words.toLowerCase().split(/\s+/).some((word) => Object.hasOwn(data.severity, word))) byId("status").value = "";
  change({ words, status: byId("status").value });
}

for (const id of FILTERS) {
  byId(id).addEventListener("input", ({ target }) => (id === "words" ? setWords(target.value) : change({ [id]: target.value })));
}
for (const header of headers) header.firstChild.addEventListener("click", () => sortBy(header.dataset.column));
byId("previous").addEventListener("click", () => turnPage(-PAGE));
byId("next").addEventListener("click", () => turnPage(PAGE));
addEventListener("popstate", restore);
restore();
