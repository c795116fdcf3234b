const body = document.body;
const cards = [...document.querySelectorAll("article")];
const getElement = id => document.getElementById(id);
const toolbar = document.querySelector("nav");
const panel = document.querySelector("aside");
const BACKGROUNDS = ["checks", "dark", "light"];

function flip() {
  body.classList.toggle("flipped");
}

function cycleBackground() {
  const background = BACKGROUNDS[(BACKGROUNDS.indexOf(body.dataset.background) + 1) % BACKGROUNDS.length];
  body.dataset.background = getElement("background-name").textContent = background;
}

function zoom() {
  const card = findCurrentCard();
  getElement("zoom").setAttribute("aria-pressed", body.classList.toggle("zoomed"));
  card?.querySelector(".pair i")?.scrollIntoView({block: "center", inline: "center"});
  card?.scrollIntoView();
}

// Return the height in pixels of the part of `card` between the toolbar and the settings panel.
function getVisibleHeight(card) {
  const {top, bottom} = card.getBoundingClientRect();
  const viewTop = Math.max(0, toolbar.getBoundingClientRect().bottom);
  return Math.min(bottom, innerHeight - panel.offsetHeight) - Math.max(top, viewTop);
}

// Return the card that keys act on, or undefined if none is in view. The focused card wins as long
// as it is prominent, since several short cards can be in view at once.
function findCurrentCard() {
  const heights = cards.map(getVisibleHeight);
  const maxHeight = heights.reduce((a, b) => Math.max(a, b), 0);
  const isProminent = index => heights[index] > 0 &&
    heights[index] >= Math.min(maxHeight, cards[index].offsetHeight) / 2;
  const focusedIndex = cards.indexOf(document.activeElement.closest("article"));
  return isProminent(focusedIndex) ? cards[focusedIndex] : cards.find((_, index) => isProminent(index));
}

function moveFocus(step) {
  const current = findCurrentCard();
  const hasFocus = current?.contains(document.activeElement);
  const nearest = current ?? cards.find(card => card.getBoundingClientRect().top > 0) ?? cards.at(-1);
  const card = hasFocus ? cards[cards.indexOf(current) + step] : nearest;
  card?.focus({preventScroll: true});
  card?.scrollIntoView();
}

function renderSettings() {
  const rules = new Map();
  for (const {dataset} of document.querySelectorAll("input:checked")) {
    const key = JSON.stringify([dataset.file, dataset.table]);
    rules.set(key, (rules.get(key) ?? "") + `  ${dataset.pattern},\n`);
  }
  getElement("lines").value = [...rules].map(([key, paths]) => {
    const [file, table] = JSON.parse(key);
    return `# In ${file}\n[[${table}]]\npaths = [\n${paths}]\nlossless = true\n`;
  }).join("\n");
  getElement("copy").textContent = "Copy";
  panel.hidden = !rules.size;
}

async function copy() {
  getElement("lines").select();  // where the clipboard is refused, the keyboard can still copy
  await navigator.clipboard.writeText(getElement("lines").value);
  getElement("copy").textContent = "Copied";
}

const KEYS = {
  f: flip,
  b: cycleBackground,
  z: zoom,
  j: () => moveFocus(1),
  k: () => moveFocus(-1),
  x: () => findCurrentCard()?.querySelector("input")?.click(),
};

getElement("copy").addEventListener("click", copy);
body.addEventListener("change", renderSettings);
if (cards.length) {
  for (const [id, action] of Object.entries({flip, background: cycleBackground, zoom})) {
    getElement(id).addEventListener("click", action);
  }
  body.addEventListener("click", event => event.target.closest(".pair") && flip());
  new ResizeObserver(() => {
    body.style.setProperty("--toolbar-height", `${toolbar.offsetHeight}px`);
  }).observe(toolbar);
  document.addEventListener("keydown", event => {
    if (!(event.ctrlKey || event.metaKey || event.altKey)) KEYS[event.key.toLowerCase()]?.();
  });
}
