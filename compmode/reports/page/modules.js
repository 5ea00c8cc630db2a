// The module tree. Each node shows the worst status inside it, and the way to the first culprits is open.

function moduleTree() {
  const node = (name, path) => ({ name, path, calls: 0, severity: 0, open: false, children: new Map() });
  const root = node("all", "");
  let opened = 0;
  for (const site of sites) {
    const way = [root];
    for (const name of site.module ? site.module.split(".") : []) {
      const { children, path } = way.at(-1);
      if (!children.has(name)) children.set(name, node(name, path ? `${path}.${name}` : name));
      way.push(children.get(name));
    }
    const open = site.status === "culprit" && opened++ < 20;
    for (const at of way) {
      at.calls += site.calls;
      at.severity = Math.max(at.severity, SEVERITY.indexOf(site.status));
      at.open ||= open;
    }
  }
  root.open = true;
  return root;
}

function moduleItem(node) {
  const [item, line, inside] = [element("li"), element("div", "node"), element("ul")];
  const toggle = element(node.children.size ? "button" : "span", "toggle");
  const name = element("button", `dot ${SEVERITY[node.severity]}`, node.name);
  name.title = `${node.path || node.name}: ${SEVERITY[node.severity]}`;
  name.onclick = () => table.within(node.path);
  line.append(toggle, name, element("span", "n", grouped(node.calls)));
  item.append(line, inside);

  function show() {
    toggle.textContent = node.open ? "▾" : "▸";
    toggle.setAttribute("aria-expanded", node.open);
    inside.replaceChildren();
    if (node.open) for (const child of node.children.values()) inside.append(moduleItem(child));
  }
  if (node.children.size) {
    toggle.onclick = () => {
      node.open = !node.open;
      show();
    };
    show();
  }
  return item;
}

if (sites.length) byId("modules").appendChild(element("ul")).append(moduleItem(moduleTree()));
