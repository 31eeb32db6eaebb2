"use strict";
// The tensor table. Only one page of rows is ever in the document, and all text goes in as text.
const PAGE = 25;
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);

const rows = data.rows.map(([step, micro, ...rest]) => {
  const [kind, name, status, remark] = rest.slice(0, 4).map((place) => data.texts[place]);
  const [l2, max, limit] = rest.slice(4).map(Number);
  const error = Math.max(l2, max);
  // As in the chart: a failure with no distance to show counts as the largest.
  const unmeasured = error === 0 && ["diverged", "missing", "undecided"].includes(status);
  const rank = unmeasured || !Number.isFinite(error) ? Number.MAX_VALUE : error;
  const text = `${name} ${kind} ${remark}`.toLowerCase();
  return { step, micro, kind, name, status, remark, l2, max, limit, unmeasured, rank, text };
});
let matching = rows;
let first = 0;

function figure(value) {
  if (value === 0) return "0";
  return Number.isFinite(value) ? value.toExponential(1).replace(/(?<=e[+-])(?=\d$)/, "0") : String(value);
}

function addRow(body, row) {
  const line = body.insertRow();
  const sizes = [row.l2, row.max].map((value) => (row.unmeasured ? "–" : figure(value)));
  const cells = [
    [row.step, "n"], [row.micro ?? "", "n"], [row.kind, "whole"], [row.name, "name"], [row.status, `standing ${row.status}`],
    [sizes[0], "n"], [sizes[1], "n"], [row.limit ? figure(row.limit) : "", "n muted"], [row.remark, "muted"],
  ];
  for (const [textContent, className] of cells) Object.assign(line.insertCell(), { textContent, className });
}

function show(start) {
  first = start;
  const page = matching.slice(first, first + PAGE);
  byId("rows").replaceChildren();
  for (const row of page) addRow(byId("rows"), row);
  const [from, to, of] = [first + 1, first + page.length, matching.length].map((n) => n.toLocaleString("en"));
  byId("shown").textContent = page.length ? `${from}–${to} of ${of}` : "No tensor matches";
  byId("previous").disabled = first === 0;
  byId("next").disabled = first + PAGE >= matching.length;
}

function filter() {
  const words = byId("words").value.toLowerCase().split(/\s+/).filter(Boolean);
  const tests = words.map((word) =>
    word.length > 1 && word[0] === "-" ? (row) => !row.text.includes(word.slice(1)) : (row) => row.text.includes(word));
  const [status, phase, step] = ["status", "phase", "step"].map((id) => byId(id).value);
  if (status) tests.push((row) => row.status === status);
  if (phase) tests.push((row) => data.phases[row.kind] === phase);
  if (step) tests.push((row) => row.step === Number(step));
  matching = rows.filter((row) => tests.every((test) => test(row)));
  if (byId("order").value) matching.sort((a, b) => b.rank - a.rank);
  show(0);
}

for (const id of ["words", "status", "phase", "step", "order"]) byId(id).addEventListener("input", filter);
byId("previous").addEventListener("click", () => show(first - PAGE));
byId("next").addEventListener("click", () => show(first + PAGE));
if (rows.some((row) => row.status === "diverged")) byId("status").value = "diverged";
filter();
