// Builds and updates elements. A string only ever becomes text, never markup.

const handlers = new WeakMap();

/** `h("a.button", {href, onclick}, ...children)`. Null and false are left out everywhere. */
export function h(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  return fill(document.createElement(tag || "div"), classes, rest);
}

export function svg(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), classes, rest);
}

/** Gives `parent` these children, keeping the elements that it can, and so focus and scroll. */
export function update(parent, ...children) {
  patchChildren(parent, nodes(children));
}

function fill(element, classes, rest) {
  const options = rest[0]?.constructor === Object ? rest.shift() : {};
  for (const [name, value] of Object.entries(options)) {
    if (absent(value)) continue;
    if (name === "style") {
      for (const property of Object.entries(value)) element.style.setProperty(...property);
    } else if (name.startsWith("on")) {
      element[name] = value;
      handlers.set(element, [...(handlers.get(element) ?? []), name]);
    } else {
      element.setAttribute(name, value === true ? "" : value);
    }
  }
  element.classList.add(...classes);
  for (const node of nodes(rest)) element.append(node);
  return element;
}

const absent = (value) => value == null || value === false;
const identity = (node) => `${node.nodeName} ${node.dataset?.key ?? ""}`;

function nodes(children) {
  const present = children.flat(Infinity).filter((child) => !absent(child));
  return present.map((child) => (child instanceof Node ? child : new Text(child)));
}

function patchChildren(parent, fresh) {
  const spare = Map.groupBy(parent.childNodes, identity);
  const wanted = fresh.map((node) => {
    const old = spare.get(identity(node))?.shift();
    return old ? patch(old, node) : node;
  });
  for (const unused of spare.values()) unused.forEach((node) => node.remove());
  let next = parent.firstChild;
  for (const node of wanted) {
    if (node === next) next = node.nextSibling;
    else parent.insertBefore(node, next);
  }
}

function patch(old, fresh) {
  if (old instanceof Text) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return old;
  }
  for (const { name } of [...old.attributes]) {
    if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) === value) continue;
    if (name === "style")
      old.style.cssText = value; // the page's policy forbids the attribute
    else old.setAttribute(name, value);
  }
  for (const name of [old, fresh].flatMap((each) => handlers.get(each) ?? [])) {
    old[name] = fresh[name];
  }
  if (handlers.has(fresh)) handlers.set(old, handlers.get(fresh));
  if (old.type === "checkbox") old.checked = fresh.checked;
  patchChildren(old, [...fresh.childNodes]);
  return old;
}
