const CYCLE_MS = 1200;
const player = document.getElementById("player");
const mosaic = player.querySelector(".mosaic");
const playButton = document.getElementById("play-button");
const frameSlider = document.getElementById("frame-slider");
const frameLabel = document.getElementById("frame-label");
const sliceSelect = document.getElementById("slice-select");  // option 0 is all slices
const overlaySelect = document.getElementById("overlay-select");
const tiles = [...player.querySelectorAll(".tile")];
const fullViewBox = player.getAttribute("viewBox");
const frameCount = FRAME_POSITIONS.length;
let timer = null;

function showFrame(frame) {
  for (const view of document.querySelectorAll(".player")) {
    // A long-axis view may have another number of frames. It shows the same fraction of its cycle.
    const groups = view.querySelectorAll(".frame");
    const shownIndex = Math.round(frame * groups.length / frameCount) % groups.length;
    groups.forEach((group, index) => group.setAttribute("visibility", index === shownIndex ? "visible" : "hidden"));
  }
  frameSlider.value = frame;
  frameLabel.value = `frame ${frame}` + (TIMES ? `, ${Math.round(TIMES[frame])} ms` : "");
  for (const cursor of document.querySelectorAll(".cursor"))
    cursor.setAttribute("transform", `translate(${FRAME_POSITIONS[frame]})`);
}
function showNextFrame() {
  showFrame((frameSlider.valueAsNumber + 1) % frameCount);
}
function setPlaying(isPlaying) {
  clearInterval(timer);
  timer = isPlaying ? setInterval(showNextFrame, CYCLE_MS / frameCount) : null;
  playButton.textContent = isPlaying ? "Pause" : "Play";
}
function showSelectedSlice() {
  const box = tiles[sliceSelect.selectedIndex - 1]?.getBBox();
  player.setAttribute("viewBox", box ? [box.x, box.y * PIXEL_ASPECT, box.width, box.height * PIXEL_ASPECT].join(" ") : fullViewBox);
  mosaic.style.clipPath = box ? `path("M${box.x} ${box.y}h${box.width}v${box.height}H${box.x}Z") view-box` : "";
}
function toggleSlice(sliceIndex) {
  sliceSelect.selectedIndex = sliceSelect.selectedIndex ? 0 : sliceIndex + 1;
  showSelectedSlice();
}
function showSelectedOverlay() {
  // A player without the selected component shows its contours instead.
  for (const element of document.querySelectorAll("[data-component]"))
    element.classList.toggle("selected", element.dataset.component === overlaySelect.value);
  document.body.classList.toggle("hide-contours", overlaySelect.value === "none");
}
function highlightSegment(section, number) {
  for (const line of section.querySelectorAll("polyline"))
    line.classList.toggle("dimmed", Boolean(number) && !line.classList.contains(`aha${number}`));
}
playButton.onclick = () => setPlaying(!timer);
frameSlider.oninput = () => { setPlaying(false); showFrame(frameSlider.valueAsNumber); };
sliceSelect.onchange = showSelectedSlice;
overlaySelect.onchange = showSelectedOverlay;
tiles.forEach((tile, index) => tile.onclick = () => toggleSlice(index));
for (const section of document.querySelectorAll(".segments"))
  section.onpointerover = event => highlightSegment(section, event.target.dataset.segment);
showFrame(frameSlider.valueAsNumber);
showSelectedOverlay();
setPlaying(!matchMedia("(prefers-reduced-motion: reduce)").matches);
