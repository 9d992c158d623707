// Users' text reaches the page as text nodes and attribute values alone, never as markup.

/** @typedef {Node | string | null | false} Child */
/** @typedef {Record<string, string | number | boolean>} Attributes */

/** @type {(node: Element, name: string, value: string) => void} */
function setAttribute(node, name, value) {
  // The content security policy refuses the attribute, and allows the property.
  if (name === "style" && node instanceof HTMLElement) node.style.cssText = value;
  else node.setAttribute(name, value);
}

/** @type {(children: Child[]) => Node[]} */
const nodesOf = (children) => children.flatMap((child) => (!child ? [] : typeof child === "string" ? new Text(child) : child));

/** @type {<E extends Element>(node: E, attributes: Attributes, children: Child[]) => E} */
function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) setAttribute(node, name, String(value));
  node.append(...nodesOf(children));
  return node;
}

/** @type {(tag: string, attributes?: Attributes, ...children: Child[]) => HTMLElement} */
export const html = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);

/** @type {(tag: string, attributes?: Attributes, ...children: Child[]) => SVGElement} */
export const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

/** @type {(colour: string) => HTMLElement} */
export const swatch = (colour) => html("span", { class: "swatch", style: `background: ${colour}` });

/** @type {(id: string) => HTMLElement} */
export const byId = (id) => /** @type {HTMLElement} */ (document.getElementById(id));

/**
 * Calls `act` with the value of the attribute whenever an element that has it is clicked. The listener is on `parent`,
 * since `patch` keeps old elements in place of new ones.
 * @type {(parent: Element, attribute: string, act: (value: string) => void) => void}
 */
export function onClick(parent, attribute, act) {
  parent.addEventListener("click", ({ target }) => {
    const value = target instanceof Element ? target.closest(`[${attribute}]`)?.getAttribute(attribute) : null;
    if (typeof value === "string") act(value);
  });
}

/** @type {(node: Node) => boolean} */
function isSelected(node) {
  const selection = getSelection();
  return Boolean(selection && !selection.isCollapsed && selection.getRangeAt(0).intersectsNode(node));
}

/**
 * Makes `nodes` the children of `parent`. Moving a node would end a selection in it, so the others move around it.
 * @type {(parent: Node, nodes: Node[]) => void}
 */
export function arrange(parent, nodes) {
  const wanted = new Set(nodes);
  for (const child of [...parent.childNodes]) if (!wanted.has(child)) child.remove();
  let next = parent.firstChild;
  for (const node of nodes) {
    while (next && next !== node && node.parentNode === parent && isSelected(node)) {
      const passed = next;
      next = next.nextSibling;
      passed.remove();
    }
    if (next === node) next = node.nextSibling;
    else parent.insertBefore(node, next);
  }
}

/** @type {(node: Node) => string} */
const keyOf = (node) => `${node.nodeName} ${node instanceof Element ? node.getAttribute("data-key") : ""}`;

/**
 * Makes the content of `parent` equal to `children` with the fewest changes, so that selections, the focus and opened
 * stacks survive an update. Elements are matched by tag and `data-key`, and then by order.
 * @type {(parent: Node, ...children: Child[]) => void}
 */
export function patch(parent, ...children) {
  /** @type {Map<string, Node[]>} */
  const spare = new Map();
  for (const old of parent.childNodes) spare.set(keyOf(old), [...(spare.get(keyOf(old)) ?? []), old]);
  const nodes = nodesOf(children).map((fresh) => {
    const old = spare.get(keyOf(fresh))?.shift();
    if (old && !old.isEqualNode(fresh)) rewrite(old, fresh);
    return old ?? fresh;
  });
  arrange(parent, nodes);
}

/** @type {(old: Node, fresh: Node) => void} */
function rewrite(old, fresh) {
  if (old instanceof Element && fresh instanceof Element) {
    for (const name of old.getAttributeNames()) if (name !== "open" && !fresh.hasAttribute(name)) old.removeAttribute(name);
    for (const { name, value } of fresh.attributes) if (old.getAttribute(name) !== value) setAttribute(old, name, value);
    patch(old, ...fresh.childNodes);
  } else if (!isSelected(old)) {
    // A sentence such as "has hung for 62 s" changes at each update. It holds still while it is selected.
    old.nodeValue = fresh.nodeValue;
  }
}
