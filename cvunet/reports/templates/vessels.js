async function decodeIntegers(text, scale = 1) {
  const bytes = Uint8Array.from(atob(text), (character) => character.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
  let sum = 0;
  const differences = new Int32Array(await new Response(stream).arrayBuffer());
  return Array.from(differences, (difference) => (sum += difference) * scale);
}

function createBoxTrace([center, size], index, color) {
  // One polyline that covers all 12 edges. The bits of each digit select a vertex.
  const path = [..."0132045157376264"].map(Number);
  const [x, y, z] = center.map((middle, axis) =>
    path.map((vertex) => middle + size[axis] * (((vertex >> axis) & 1) - 0.5)));
  const text = path.map((_, step) => (step === 9 ? String(index + 1) : ""));
  return {
    type: "scatter3d", mode: "lines+text", x, y, z, text, hoverinfo: "skip",
    line: { color: color, width: 4 }, textfont: { color: color, size: 16 },
  };
}

async function showScene(element, scene) {
  const [x, y, z, radii] = await Promise.all(scene.lengths.map((each) => decodeIntegers(each, scene.step)));
  const [i, j, k] = await Promise.all(scene.faces.map((each) => decodeIntegers(each)));
  const vessels = {
    type: "mesh3d", x, y, z, i, j, k, intensity: radii, cmin: 0, cmax: scene.max_radius,
    colorscale: [[0, "#3b4cc0"], [0.3, "#22a8c4"], [0.6, "#f0e442"], [1, "#e8431c"]],
    colorbar: { title: { text: "Radius (mm)" }, len: 0.6, thickness: 14 },
    lighting: { ambient: 0.55, diffuse: 0.7, specular: 0.2 },
    hovertemplate: "radius %{intensity:.2f} mm<br>LPS %{x:.1f}, %{y:.1f}, %{z:.1f}<extra></extra>",
  };
  const createAxis = (text) => ({ title: { text }, showbackground: false, gridcolor: "#333", showspikes: false });
  const layout = {
    paper_bgcolor: "#10151b", font: { color: "#d5dbe1" }, showlegend: false,
    margin: { l: 0, r: 0, t: 0, b: 0 },
    scene: {
      aspectmode: "data", camera: { eye: { x: 0.4, y: -1.35, z: 0.35 } },
      xaxis: createAxis("Left (mm)"), yaxis: createAxis("Posterior (mm)"), zaxis: createAxis("Superior (mm)"),
    },
  };
  const findings = scene.findings.map((finding, index) => createBoxTrace(finding, index, scene.color));
  const modeBarButtons = [["toImage", "pan3d", "orbitRotation", "tableRotation", "resetCameraLastSave3d"]];
  element.textContent = "";
  await Plotly.newPlot(element, [vessels, ...findings], layout, { displaylogo: false, responsive: true, modeBarButtons });
  element.dataset.ready = "yes";
}
