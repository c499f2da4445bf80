// @ts-check
// Curves over steps, with the job's losses and scalings marked on them.

import { compact, count, element } from "./text.js";

/**
 * @typedef {object} Curve
 * @property {string} label
 * @property {[number, number | null][]} points Steps and values.
 * @property {boolean} [hidden] Until its name is clicked.
 *
 * @typedef {object} Mark
 * @property {number} step
 * @property {string} label
 * @property {"bad" | "scaled"} tone
 */

const HEIGHT = 200;
const COLOURS = 4;
const FEWEST_STEPS = 4;
const FONT = "system-ui, sans-serif";

/**
 * A canvas needs a colour resolved for the present theme.
 * @param {string} name
 * @returns {string}
 */
function colour(name) {
  const sample = document.body.appendChild(element("i", ""));
  sample.style.color = `var(--${name})`;
  const resolved = getComputedStyle(sample).color;
  sample.remove();
  return resolved;
}

/**
 * @param {uPlot} plot
 * @param {Mark[]} marks In order of step.
 */
function drawMarks({ ctx, bbox, valToPos }, marks) {
  const unit = uPlot.pxRatio;
  const tones = { bad: colour("bad"), scaled: colour("scaled") };
  // Where each of the two rows of labels, above the curves, is free from.
  const freeFrom = [0, 0];
  ctx.save();
  ctx.font = `${11 * unit}px ${FONT}`;
  ctx.textAlign = "left";
  ctx.textBaseline = "bottom";
  ctx.lineWidth = unit;
  ctx.setLineDash([3 * unit, 3 * unit]);
  for (const { step, label, tone } of marks) {
    const x = Math.round(valToPos(step, "x", true));
    if (x < bbox.left - 1 || x > bbox.left + bbox.width + 1) continue;
    ctx.strokeStyle = ctx.fillStyle = tones[tone];
    ctx.beginPath();
    ctx.moveTo(x, bbox.top);
    ctx.lineTo(x, bbox.top + bbox.height);
    ctx.stroke();
    const width = ctx.measureText(label).width;
    const left = Math.min(x - width / 2, ctx.canvas.width - width);
    const row = freeFrom.findIndex((edge) => edge <= left);
    if (row >= 0) {
      ctx.fillText(label, left, bbox.top - (1 + 12 * row) * unit);
      freeFrom[row] = left + width + 6 * unit;
    }
  }
  ctx.restore();
}

/** The steps that all the charts show. It outlasts their plots, which are often built anew. */
export class Zoom {
  /** @param {() => void} onChange */
  constructor(onChange) {
    this.onChange = onChange;
    this.lastStep = 1;
    /** @type {[number, number] | undefined} Absent while they show every step. */
    this.chosen = undefined;
  }

  /** @returns {[number, number]} */
  get range() {
    return this.chosen ?? [0, this.lastStep];
  }

  /**
   * @param {number} from
   * @param {number} width
   */
  choose(from, width) {
    const span = Math.max(Math.round(width), FEWEST_STEPS);
    const start = Math.round(Math.max(0, Math.min(from, this.lastStep - span)));
    this.chosen = span < this.lastStep ? [start, start + span] : undefined;
    this.onChange();
  }

  /**
   * @param {number} factor Of the width, about its middle.
   * @param {number} shift In widths.
   */
  move(factor, shift = 0) {
    const [from, to] = this.range;
    this.choose(from + (to - from) * (shift + (1 - factor) / 2), (to - from) * factor);
  }

  reset() {
    this.choose(0, Infinity);
  }
}

export class Chart {
  /**
   * @param {HTMLElement} holder
   * @param {Zoom} zoom
   * @param {(value: number | null | undefined) => string} format
   * @param {boolean} fromZero
   */
  constructor(holder, zoom, format, fromZero = false) {
    this.holder = holder;
    this.zoom = zoom;
    this.format = format;
    this.fromZero = fromZero;
    /** @type {uPlot | undefined} */
    this.plot = undefined;
    /** @type {Mark[]} */
    this.marks = [];
    /** What the plot was built for: it can't change its curves or its colours. */
    this.layout = "";
    /** @type {Map<string, boolean>} The curves that the user has shown or hidden. */
    this.toggled = new Map();
    holder.title = "Drag to zoom, and double-click to go back";
    holder.addEventListener("dblclick", () => zoom.reset());
    new ResizeObserver(() => this.plot?.setSize({ width: holder.clientWidth, height: HEIGHT })).observe(holder);
  }

  /**
   * @param {Curve[]} all
   * @param {Mark[]} marks
   * @param {string} excuse Shown while there is no point.
   */
  show(all, marks, excuse) {
    const curves = all.filter((curve) => curve.points.length > 0);
    const layout = JSON.stringify([curves.map((curve) => curve.label), colour("faint"), curves.length || excuse]);
    if (layout !== this.layout) {
      this.plot?.destroy();
      this.holder.replaceChildren(...(curves.length ? [] : [element("p", "faint", excuse)]));
      this.plot = curves.length ? new uPlot(this.options(curves), undefined, this.holder) : undefined;
      this.layout = layout;
      this.letKeysToggleCurves();
    }
    this.marks = marks;
    const tables = curves.map(({ points }) => [points.map(([step]) => step), points.map(([, value]) => value)]);
    // So that the legend's step is the job's, in every chart.
    const span = [[0, this.zoom.lastStep]];
    this.plot?.setData(uPlot.join(/** @type {uPlot.AlignedData[]} */ ([...tables, span])));
  }

  /** @param {uPlot} plot */
  zoomToSelection(plot) {
    const { left, width } = plot.select;
    if (width <= 0) return;
    const [from, to] = [plot.posToVal(left, "x"), plot.posToVal(left + width, "x")];
    plot.setSelect({ left: 0, top: 0, width: 0, height: 0 }, false);
    this.zoom.choose(from, to - from);
  }

  letKeysToggleCurves() {
    // The first name in the legend is the step's.
    [...this.holder.querySelectorAll(".u-series th")].slice(1).forEach((name, place) => {
      name.setAttribute("tabindex", "0");
      name.setAttribute("role", "button");
      name.addEventListener("keydown", (event) => {
        if (!["Enter", " "].includes(/** @type {KeyboardEvent} */ (event).key)) return;
        event.preventDefault();
        this.plot?.setSeries(place + 1, { show: !this.plot.series[place + 1]?.show });
      });
    });
  }

  /**
   * @param {Curve[]} curves
   * @returns {uPlot.Options}
   */
  options(curves) {
    /** @type {uPlot.Axis} */
    const axis = {
      stroke: colour("faint"),
      font: `11px ${FONT}`,
      grid: { stroke: colour("line"), width: 1 },
      ticks: { show: false },
      values: (_, splits) => splits.map(compact),
    };
    /** @type {(curve: Curve, place: number) => uPlot.Series} */
    const series = ({ label, hidden }, place) => ({
      label,
      show: this.toggled.get(label) ?? !hidden,
      stroke: colour(`series-${place % COLOURS}`),
      dash: place < COLOURS ? [] : [6, 2 + place],
      width: 1.75,
      spanGaps: true,
      points: { size: 5, fill: colour(`series-${place % COLOURS}`) },
      // The latest, unless the pointer is over another.
      value: (plot, value, index, at) =>
        this.format(at == null ? Array.from(plot.data[index] ?? []).findLast((one) => one != null) : value),
    });
    return {
      width: this.holder.clientWidth,
      height: HEIGHT,
      padding: [26, 14, 0, 0],
      scales: {
        x: { time: false, range: () => this.zoom.range },
        y: this.fromZero ? { range: (_, __, most) => [0, 1.1 * most || 1] } : {},
      },
      axes: [
        { ...axis, size: 22, space: 60, incrs: [...Array(15).keys()].flatMap((n) => [1, 2, 5].map((m) => m * 10 ** n)) },
        { ...axis, size: 48 },
      ],
      series: [
        { label: "step", value: (plot, step, _, at) => count(at == null ? plot.data[0]?.at(-1) : step) },
        ...curves.map(series),
      ],
      legend: { markers: { width: 0, fill: (_, index) => colour(`series-${(index - 1) % COLOURS}`) } },
      cursor: {
        y: false,
        drag: { setScale: false },
        // Curves have points at different steps, so each shows its nearest.
        hover: { prox: 40, skip: [undefined, null] },
      },
      hooks: {
        draw: [(plot) => drawMarks(plot, this.marks)],
        setSelect: [(plot) => this.zoomToSelection(plot)],
        setSeries: [(_, index, { show }) => {
          const label = curves[(index ?? 0) - 1]?.label;
          if (label != null && show != null) this.toggled.set(label, show);
        }],
      },
    };
  }
}
