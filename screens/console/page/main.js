// The entry point: connects to the console server and builds the page from the machine's layout.

import { initBeamPanel } from "./beam.js";
import { getElement } from "./components.js";
import { connectFeed, fetchRights } from "./connection.js";
import { initProposalPanel } from "./proposal.js";
import { initStatus } from "./status.js";
import { initTabs } from "./tabs.js";

let initialLayoutJson;

connectFeed(async (layout) => {
  if (initialLayoutJson === undefined) {
    initialLayoutJson = JSON.stringify(layout);
    initStatus(layout);
    initBeamPanel(layout);
    initProposalPanel(layout);
    initTabs(layout);
  } else if (initialLayoutJson !== JSON.stringify(layout)) {
    location.reload(); // the console restarted with a different config
  }
  const { mode, operates: canOperate } = await fetchRights();
  document.body.classList.toggle("operates", canOperate);
  const readOnlyText = mode === "view" ? "Viewing only" : "Viewing: commands need the token";
  getElement("rights").textContent = canOperate ? "" : readOnlyText;
});
