// Asks for a token.

import { token } from "../api.js";
import { h } from "../dom.js";
import { form, invalid, labelled } from "../parts/form.js";
import { heading, notice } from "../parts/layout.js";

export default function signIn({ root, refused, onToken }) {
  const secret = h("input", {
    name: "token",
    type: "password",
    placeholder: "cf_…",
    required: true,
  });
  const lasting = h("input", { type: "checkbox" });
  const hint = [
    "The server's operator makes one with ",
    h("code", "convforge-server token create NAME"),
  ];

  function send() {
    if (!/^[!-~]+$/.test(secret.value.trim())) {
      throw invalid("token", "Paste the token alone. It starts with cf_ and has no spaces.");
    }
    token.set(secret.value.trim(), lasting.checked);
    onToken();
  }
  const fields = [
    heading("Sign in"),
    refused && notice("error", "That token is not one of this server's, or has been revoked."),
    labelled("Token", secret, hint),
    h("label.inline", lasting, "Stay signed in on this browser"),
  ];
  root.append(h("section.card.sign-in", form("Sign in", send, fields)));
  secret.focus();
}
