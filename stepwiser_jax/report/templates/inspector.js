"use strict";
// Everything from a run goes into the page through `append`, which makes text of a string.

const PAGE = 20;
const byId = (id) => document.getElementById(id);
const views = JSON.parse(byId("views").textContent);

const differ = (a, b) => Boolean(a && b) && (a === "none" || (a === "negative") !== (b === "negative"));
const FILTERS = {
  "The judge disagrees with the label": [["verdict", "label"], (step) => differ(step.verdict, step.label)],
  "The judge disagrees with gold": [["verdict", "gold"], (step) => differ(step.verdict, step.gold)],
  "The label disagrees with gold": [["label", "gold"], (step) => differ(step.label, step.gold)],
  "A negative label": [["label"], (step) => step.label === "negative"],
  "A negative verdict": [["verdict"], (step) => step.verdict === "negative"],
  "No verdict": [["verdict"], (step) => step.verdict === "none"],
  "A rejected chunk": [["fate"], (step) => step.fate !== "accepted"],
  "Every attempt at a chunk rejected": [["fate"], (step) => step.fate.startsWith("kept")],
};
let matches = [];

function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children.filter(Boolean));
  return made;
}

function mathml(node) {
  if (typeof node === "string") return node;
  const [tag, attributes, ...children] = node;
  const made = document.createElementNS("http://www.w3.org/1998/Math/MathML", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children.map(mathml));
  return made;
}

const prose = (className, pieces) => pieces && element("div", className, ...pieces.map((piece) => mathml(piece.math ?? piece)));
const source = (pieces = []) => pieces.map((piece) => piece.tex ?? piece).join("");
const fixed = (value) => (value === undefined ? "?" : value.toFixed(2));

function stepRow(step, test) {
  const score = step.score === undefined ? "" : ` ${fixed(step.score)}`;
  const mark = (name, value, more = "") => value && element("span", value, `${name}${value}${more}`);
  const marks = element(
    "div",
    "marks",
    (step.before ?? step.after) !== undefined && element("span", "", `Q ${fixed(step.before)} → ${fixed(step.after)}`),
    mark("label: ", step.label),
    mark("gold: ", step.gold),
    mark("judge: ", step.verdict, score),
    mark("", step.fate, score),
  );
  const row = element("div", "step", element("div", "at", `${step.at}`), prose("text", step.text ?? []));
  row.append(element("div", "", marks, prose("analysis", step.analysis)));
  row.classList.toggle("match", Boolean(test?.(step)));
  row.classList.toggle("thrown", step.fate === "rejected");
  return row;
}

const chosenTest = () => FILTERS[byId("filter").value]?.[1];

function showMore() {
  const shown = byId("solutions").childElementCount;
  for (const { id, about, problem, steps } of matches.slice(shown, shown + PAGE)) {
    const head = element("header", "", prose("problem", problem), element("span", "note", about ? `${about} · ${id}` : id));
    byId("solutions").append(element("article", "", head, ...steps.map((step) => stepRow(step, chosenTest()))));
  }
  byId("more").hidden = shown + PAGE >= matches.length;
}

function searchable(solution) {
  const texts = [solution.problem, ...solution.steps.flatMap((step) => [step.text, step.analysis])];
  return (solution.words ??= [solution.id, solution.about || "", ...texts.map((text) => source(text))].join("\n").toLowerCase());
}

function applyFilters() {
  const [test, words] = [chosenTest(), byId("search").value.trim().toLowerCase()];
  const { solutions } = views[byId("view").selectedIndex];
  matches = solutions.filter((each) => (!test || each.steps.some(test)) && searchable(each).includes(words));
  byId("count").textContent = `Matching: ${matches.length} of ${solutions.length}.`;
  byId("solutions").replaceChildren();
  showMore();
}

function showView() {
  const view = views[byId("view").selectedIndex];
  const steps = view.solutions.flatMap((solution) => solution.steps);
  const usable = Object.keys(FILTERS).filter((name) => steps.some((step) => FILTERS[name][0].every((key) => key in step)));
  byId("filter").replaceChildren(...["All", ...usable].map((name) => new Option(name)));
  byId("sampled").textContent = view.note;
  applyFilters();
}

byId("view").append(...views.map((view) => new Option(view.title)));
byId("view").addEventListener("change", showView);
byId("filter").addEventListener("change", applyFilters);
byId("search").addEventListener("input", applyFilters);
byId("more").addEventListener("click", showMore);
showView();
