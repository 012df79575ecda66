// The address says what is chosen, so a view can be linked to and the back button works.
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const rows = [...byId("rows").children];
const graphs = [...document.querySelectorAll(".graph")];
const timing = byId("filter").textContent;

function choose(within, elements) {
  within.querySelectorAll(".chosen").forEach((element) => element.classList.remove("chosen"));
  elements.forEach((element) => element.classList.add("chosen"));
  const pane = elements[0]?.closest(".scroll");
  const top = pane ? elements[0].offsetTop - pane.scrollTop : 0;
  if (pane && (top < 0 || top > pane.clientHeight - 24)) pane.scrollTop += top - 60;
}

const lineElement = (key) => document.querySelector(`[data-line="${key}"]`);

function keepRows(line) {
  const kept = new Set(line?.kernels);
  rows.forEach((row, n) => (row.hidden = Boolean(line) && !kept.has(n)));
  byId("filter").textContent = line ? `from ${line.place}` : timing;
  byId("all").hidden = !line;
}

const views = {
  all: () => keepRows(),
  kernel(n) {
    const kernel = data.kernels[n];
    if (!kernel) return;
    if (rows[n].hidden) keepRows();
    choose(byId("rows"), [rows[n]]);
    choose(byId("source"), kernel.lines.map(lineElement));
    const name = rows[n].querySelector("code").textContent;
    byId("about").textContent = `${name}: ${kernel.operators.join(", ")}`;
    byId("listing").textContent = data.sources[kernel.source];
  },
  line(key) {
    keepRows(data.lines[key]);
    views.kernel(data.lines[key].kernels[0]);
    choose(byId("source"), [lineElement(key)]);
  },
  stage(graph, n) {
    const [nav, text] = graphs[graph].querySelectorAll("nav, pre");
    choose(nav, [nav.children[n]]);
    text.textContent = data.stages[graph][n];
    text.hidden = false;
  },
};

function show() {
  const [view, ...numbers] = location.hash.slice(1).split("-");
  views[view]?.(...numbers.map(Number));
}

for (const button of document.querySelectorAll("[data-by]")) {
  const key = (row) => Number(row.dataset[button.dataset.by]);
  button.onclick = () => byId("rows").append(...rows.toSorted((a, b) => key(a) - key(b)));
}

graphs.forEach((graph, n) => {
  const chart = graph.querySelector("svg"), steps = data.memory[n];
  if (!chart) return;
  const stepAt = (event) => {
    const { left, width } = chart.getBoundingClientRect();
    return steps[Math.floor(((event.clientX - left) / width) * steps.length)] ?? steps.at(-1);
  };
  chart.onmousemove = (event) => {
    graph.querySelector("output").textContent = stepAt(event).slice(0, 2).join(": ");
  };
  chart.onclick = (event) => {
    const kernel = stepAt(event)[2];
    if (kernel === null) return;
    location.hash = `kernel-${kernel}`;
    byId("explorer").scrollIntoView();
  };
});

addEventListener("hashchange", show);
views.kernel(0);
show();
