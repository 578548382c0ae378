// How each task's pass rate changed.

import { byId, html } from "./shared.js";

byId("tab-tasks").append(html`<h2>Tasks</h2>`);

export const applies = () => false;

export async function refresh() {}
