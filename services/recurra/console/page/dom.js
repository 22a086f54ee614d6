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

export const short = (number) => String(Number.isInteger(number) ? number : Number(number.toPrecision(4)));

export async function ask(path, options) {
  const response = await fetch(path, options);
  const isJson = response.headers.get("Content-Type")?.includes("json");
  const body = isJson ? await response.json() : { error: await response.text() };
  if (!response.ok) throw new Error(body.error);
  return body;
}
