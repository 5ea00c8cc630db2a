// The op table. Only the rows in view exist, and a filter is tried on each site once, not on each call.

function callTable() {
  const ROW_HEIGHT = 26;
  const [viewport, rows] = [byId("viewport"), byId("rows")];
  const texts = sites.map((site) =>
    [site.op, site.module, site.status, site.reason, manyRuns ? data.runs[site.run] : ""].join("\n").toLowerCase(),
  );
  let [shown, module, chosen] = [[], "", null];

  function row(i, position) {
    const site = siteOf(i);
    const made = element("div", `row ${SEVERITY.includes(site.status) ? site.status : ""}`);
    made.classList.toggle("chosen", i === chosen);
    made.style.top = `${position * ROW_HEIGHT}px`;
    made.title = `${describeCall(i)}${site.reason && `\n${site.reason}`}`;
    made.append(
      element("span", "n", calls.call[i]),
      element("span", "n", calls.step[i]),
      element("code", "", site.op),
      element("code", "", site.module),
      element("span", "dot", site.run in data.ranks ? `${site.status}, ${shortRun(site.run)}` : site.status),
      element("span", "n", figure(calls.local[i])),
      element("span", "n", figure(calls.drift[i])),
    );
    return made;
  }

  function draw() {
    const first = Math.max(0, Math.floor(viewport.scrollTop / ROW_HEIGHT) - 10);
    const inView = shown.slice(first, first + Math.ceil(viewport.clientHeight / ROW_HEIGHT) + 20);
    rows.replaceChildren(...inView.map((i, k) => row(i, first + k)));
  }

  function filter() {
    const words = byId("filter").value.toLowerCase().match(/rank \d+|\S+/g) ?? [];
    const [status, order] = [byId("status").value, calls[byId("order").value]];
    const passes = sites.map(
      (site, k) =>
        (!status || site.status === status) &&
        (!module || `${site.module}.`.startsWith(`${module}.`)) &&
        words.every((word) => (word.startsWith("rank ") ? word === shortRun(site.run) : texts[k].includes(word))),
    );
    shown = [];
    for (let i = 0; i < total; i++) if (passes[calls.site[i]]) shown.push(i);
    if (order) shown.sort((a, b) => (order[b] ?? -1) - (order[a] ?? -1) || a - b);
    byId("matches").textContent = `${grouped(shown.length)} of ${grouped(total)}`;
    byId("scope").hidden = !module;
    byId("scope").textContent = `in ${module} ×`;
    rows.style.height = `${shown.length * ROW_HEIGHT}px`;
    viewport.scrollTop = 0;
    draw();
  }

  function within(path) {
    module = path;
    filter();
  }

  function reveal(i) {
    for (const id of ["filter", "status", "order"]) byId(id).value = "";
    chosen = i;
    within("");
    viewport.scrollTop = (i - 5) * ROW_HEIGHT;
    byId("calls").scrollIntoView({ block: "nearest" });
  }

  if (Object.keys(data.ranks).length) byId("calls").style.setProperty("--status-width", "140px");
  for (const status of new Set(sites.map((site) => site.status))) byId("status").add(new Option(status, status));
  for (const id of ["filter", "status", "order"]) byId(id).addEventListener("input", filter);
  byId("scope").onclick = () => within("");
  viewport.addEventListener("scroll", draw);
  filter();
  return { within, reveal };
}

const table = sites.length ? callTable() : null;
