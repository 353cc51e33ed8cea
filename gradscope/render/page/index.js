// The list of findings scrolls their pane. As plain links they would scroll the header out of sight too.

for (const link of document.querySelectorAll(".index a")) {
  link.onclick = (event) => {
    event.preventDefault();
    const card = document.querySelector(link.hash);
    card.parentElement.scrollTop += card.getBoundingClientRect().top - card.parentElement.getBoundingClientRect().top;
    card.scrollIntoView({ block: "nearest" });
  };
}
