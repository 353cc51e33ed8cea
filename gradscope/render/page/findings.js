// Keeps the chosen finding, its graph and the address in step. Every way of choosing goes through `choose`.

const LAST_ITERATION = -1;
const cards = all(".finding");
const explorer = views.length ? new Explorer() : null;
let chosenFinding = null;

const addressOf = (finding) => (finding === LAST_ITERATION ? "#last-iteration" : `#finding-${finding + 1}`);

/** The finding that an address names, or undefined. */
function findingAt(address) {
  return [LAST_ITERATION, ...cards.keys()].find((finding) => addressOf(finding) === address);
}

function display(finding) {
  if (finding === chosenFinding) return;
  chosenFinding = finding;
  for (const part of all("[data-finding]")) {
    const isChosen = Number(part.dataset.finding) === finding;
    part.classList.toggle("shown", isChosen);
    part.ariaCurrent = isChosen ? "true" : null;
  }
  if (!explorer) return;
  byId("view").value = finding;
  explorer.showFinding(finding);
}

function choose(finding) {
  if (location.hash !== addressOf(finding)) history.pushState(null, "", addressOf(finding));
  display(finding);
}

/** Scrolls the findings' own pane first, so that the header stays in sight where it can. */
function revealCard(finding) {
  const card = cards[finding];
  if (!card) return;
  card.parentElement.scrollTop += card.getBoundingClientRect().top - card.parentElement.getBoundingClientRect().top;
}

function goTo(finding) {
  revealCard(finding);
  const target = cards[finding] ?? byId("graph");
  target.focus({ preventScroll: true });
  const isStacked = getComputedStyle(byId("graph")).getPropertyValue("--stacked");
  const part = cards[finding] ?? document.querySelector(".explorer");
  (isStacked ? part : byId("graph")).scrollIntoView({ block: "nearest" });
}

function followAddress() {
  const named = findingAt(location.hash);
  display(named ?? (cards.length ? 0 : LAST_ITERATION));
  if (named !== undefined) goTo(named);
}

function onActivate(event) {
  const linked = findingAt(event.target.closest("a")?.hash);
  if (linked !== undefined) {
    event.preventDefault();
    choose(linked);
    goTo(linked);
    return;
  }
  const card = event.target.closest(".finding");
  const row = event.target.closest("[data-line]");
  if (card) choose(Number(card.dataset.finding));
  if (row) explorer?.chooseLine(Number(row.dataset.line));
}

document.addEventListener("click", onActivate);
document.addEventListener("keydown", (event) => event.key === "Enter" && event.target.dataset.line && onActivate(event));
window.addEventListener("hashchange", followAddress);
if (explorer) {
  byId("view").onchange = ({ target }) => {
    choose(Number(target.value));
    revealCard(chosenFinding);
  };
}
followAddress();
