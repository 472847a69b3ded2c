// Light, dark or the system's. Not a module, so that it runs before the first paint.

document.documentElement.style.colorScheme = localStorage.getItem("theme") ?? "";

addEventListener("DOMContentLoaded", () => {
  const choice = document.getElementById("theme");
  choice.value = document.documentElement.style.colorScheme;
  choice.onchange = () => {
    document.documentElement.style.colorScheme = choice.value;
    localStorage.setItem("theme", choice.value);
  };
});
