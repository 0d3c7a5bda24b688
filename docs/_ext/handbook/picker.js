// PLANS, which the build writes above this line, holds an answer for every state of the form.
const picker = document.getElementById("picker");
const form = picker.querySelector("form");

function showAnswer() {
  const [verdict, markup] = PLANS[[...new FormData(form).values()].join(" ")];
  picker.querySelector(".verdict").textContent = verdict;
  picker.querySelector(".answer").innerHTML = markup;
}

picker.addEventListener("click", ({ target }) => {
  if (!target.matches("button")) return;
  // Unlike navigator.clipboard, this also works on a site that is served without TLS.
  getSelection().selectAllChildren(target.closest("figure").querySelector("pre"));
  target.textContent = document.execCommand("copy") ? "Copied" : "Selected";
});
form.addEventListener("change", showAnswer);
addEventListener("pageshow", showAnswer); // by now the browser has restored the choices of an earlier visit
