function showFindings(section, runs) {
  const view = ({ title, evidence, fix }) => el("div.finding", el("h3.below", title), el("p", evidence), el("p", fix));
  const named = runs.filter((run) => run.findings.length);
  const card = (run) => el("div.card", runs.length > 1 && el("p", runName(run)), run.findings.map(view));
  section.append(...named.map(card));
  section.hidden = !named.length;
}
