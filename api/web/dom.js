// Every node on the page is made here, from text. Nothing is ever parsed as markup.

export const byId = (id) => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

export const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;

// The few marks that models use most: fenced code, `code` and **bold**. A fence may still be open.
export function formatted(text) {
  return text.split(/\n?^```.*\n?/m).flatMap((part, index) => (index % 2 ? element("pre", {}, part) : inline(part)));
}

function inline(text) {
  return text.split(/(`[^`\n]+`|\*\*[^*\n]+\*\*)/).map((part, index) => {
    if (index % 2 === 0) return part;
    return part[0] === "`" ? element("code", {}, part.slice(1, -1)) : element("strong", {}, part.slice(2, -2));
  });
}
