// DOM helpers. Text enters the page only as text nodes, never as markup.
"use strict";

const SVG_TAGS = ["svg", "polyline", "circle"];

const getElement = (id) => document.getElementById(id);

/** Create an element from a "tag.class.class" selector. Null attributes and falsy children are skipped. */
function createElement(selector, attributes, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = SVG_TAGS.includes(tag) ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  element.classList.add(...classes);
  for (const [name, value] of Object.entries(attributes)) {
    if (value != null) element.setAttribute(name, value);
  }
  element.append(...children.filter(Boolean));
  return element;
}

/** Replace only the children that differ, so that a refresh preserves the text selection and the focus. */
function setChildren(id, ...children) {
  const parent = getElement(id);
  const focusedHash = parent.contains(document.activeElement) && document.activeElement.hash;
  const oldNodes = [...parent.childNodes];
  const newNodes = children.filter(Boolean).map((child) => (child.nodeType ? child : new Text(child)));
  newNodes.forEach((node, i) => {
    if (!oldNodes[i]) parent.append(node);
    else if (!oldNodes[i].isEqualNode(node)) oldNodes[i].replaceWith(node);
  });
  for (const node of oldNodes.slice(newNodes.length)) node.remove();
  if (focusedHash) [...parent.querySelectorAll("a")].find((link) => link.hash === focusedHash)?.focus({ preventScroll: true });
}

/** Create a labelled value for a description list. */
const createStatistic = (label, text, isError) =>
  createElement("div", {}, createElement("dt", {}, label), createElement(isError ? "dd.error" : "dd", {}, text));
