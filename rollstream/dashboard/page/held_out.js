// The held-out rollouts of each version.

import { byId, html } from "./shared.js";

byId("tab-held_out").append(html`<h2>Held-out</h2>`);

export const applies = () => false;

export async function refresh() {}
