// Text goes into the page only through `textContent`, so whatever a model or a user writes stays text.

export const $ = id => document.getElementById(id);

export function add(parent, tag, className = "", text = "") {
  const node = document.createElement(tag);
  node.className = className;
  node.textContent = text;
  return parent.appendChild(node);
}
