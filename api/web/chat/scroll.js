// Keeps the conversation's end in view, until the reader scrolls up and again once they are back.
import { byId } from "../core/dom.js";

const NEAR_END_PX = 32;
const scroller = byId("scroller");
let isFollowing = true;
let isSelecting = false;
let lastTop = 0;

const distance = () => scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight;

// By the direction of a scroll, and not by the distance alone: one new block may be taller than any margin.
function notice() {
  if (scroller.scrollTop < lastTop && distance() > 2) isFollowing = false;
  else if (scroller.scrollTop > lastTop && distance() < NEAR_END_PX) isFollowing = true;
  lastTop = scroller.scrollTop;
  byId("to-end").hidden = isFollowing || distance() < NEAR_END_PX;
}

function keepUp() {
  if (isFollowing && !isSelecting) scroller.scrollTop = scroller.scrollHeight;
  lastTop = scroller.scrollTop;
  notice();
}

export function followEnd() {
  isFollowing = true;
  keepUp();
}

export function stayPut() {
  isFollowing = false;
}

export function setUpScroll() {
  const observer = new ResizeObserver(keepUp);
  for (const node of [scroller, byId("messages")]) observer.observe(node);
  scroller.onscroll = notice;
  scroller.addEventListener("mousedown", ({ button }) => (isSelecting = button === 0));
  for (const name of ["mouseup", "dragend"]) addEventListener(name, () => (isSelecting = false));
  byId("to-end").onclick = () => {
    followEnd();
    scroller.focus();
  };
}
