// Building the page. Strings always become text nodes, so nothing from a user is ever markup.

export const byId = (id) => document.getElementById(id);

export function make(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

export function draw(tag, attributes = {}, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

/** Replaces an element's children only if they differ, so that a poll keeps selections and screen readers quiet. */
export function fill(element, ...children) {
  const fresh = make("div", {}, ...children.filter(Boolean)).childNodes;
  const old = element.childNodes;
  if (fresh.length !== old.length || [...fresh].some((node, at) => !node.isEqualNode(old[at]))) {
    element.replaceChildren(...fresh);
  }
}

/** Returns a name and its value, as an entry of a `<dl>`. */
export const fact = (name, value) => make("div", {}, make("dt", {}, name), make("dd", {}, value));

/** Returns a command to copy. Its lines break only between words, and not after a flag's dashes. */
export function command(text) {
  const words = text.split(" ").flatMap((word) => [" ", make("span", {}, word)]);
  return make("code", { className: "command" }, ...words.slice(1));
}

/**
 * Shows `entries`, each `{key, parts}`, as a list of buttons of which `chosen` is pressed.
 * A key keeps its button, and so the keyboard's focus, as others come and go.
 */
export function showList(list, entries, chosen, choose) {
  const keys = new Set(entries.map(({ key }) => key));
  for (const item of [...list.children]) if (!keys.has(item.key)) item.remove();
  const items = new Map([...list.children].map((item) => [item.key, item]));
  let next = list.firstChild;
  for (const { key, parts } of entries) {
    const item = items.get(key) ?? make("li", { key }, make("button", { onclick: () => choose(key) }));
    if (item === next) next = next.nextSibling;
    else list.insertBefore(item, next);
    fill(item.firstChild, ...parts);
    item.firstChild.ariaPressed = key === chosen;
  }
}
