"use strict";
// The Copy button of each command. Without a script it stays hidden, and one click selects the command.
async function copy(command) {
  getSelection().selectAllChildren(command);
  try {
    await navigator.clipboard.writeText(command.textContent);
    return true;
  } catch {
    return document.execCommand("copy"); // a page served over plain HTTP has no clipboard
  }
}

for (const button of document.querySelectorAll(".command button")) {
  button.hidden = false;
  button.addEventListener("click", async () => {
    button.textContent = (await copy(button.previousElementSibling)) ? "Copied" : "Selected";
  });
  button.addEventListener("blur", () => (button.textContent = "Copy"));
}
