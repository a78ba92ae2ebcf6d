// From the lines that a view gives to the points that a chart draws.

// A line with fewer points than this is not smoothed, and each of its points gets a dot.
export const FEW_POINTS = 25;

// A line has a `name`, `points` as pairs of x and y, and perhaps a `band`, with a pair of low and high for
// each point. In the result, a point has `x`, its `raw` value, the smoothed `y`, and `low` and `high`.
export function prepareLine(line, settings) {
  const smoothing = line.points.length < FEW_POINTS ? 0 : settings.smoothing;
  const smoothed = movingAverage(line.points, smoothing);
  const points = line.points.map(([x, raw], index) => {
    const [low, high] = line.band?.[index] ?? [raw, raw];
    return { x, raw, y: smoothed[index], low, high };
  });
  const inRange = points.filter((point) => isInRange(point.x, settings));
  const drawable = settings.logY ? inRange.filter((point) => point.raw > 0 && point.y > 0) : inRange;
  return {
    name: line.name,
    points: drawable,
    isSmoothed: smoothing > 0,
    hasBand: line.band?.length > 0,
    omitsValues: drawable.length < inRange.length,
  };
}

// An exponential moving average, corrected for its bias towards zero at the start.
function movingAverage(points, decay) {
  let sum = 0;
  let weight = 0;
  return points.map(([, value]) => {
    sum = decay * sum + (1 - decay) * value;
    weight = decay * weight + (1 - decay);
    return sum / weight;
  });
}

function isInRange(x, { from, to, logX }) {
  if (!Number.isFinite(x) || (logX && x <= 0)) {
    return false;
  }
  return x >= (from ?? -Infinity) && x <= (to ?? Infinity);
}

// The service's ceiling keeps a curve that blew up from flattening the others. It knows only the mean over
// seeds, so it is raised until the band around every mean below it fits too.
export function ceilingWithBands(lines, ceiling) {
  let raised = ceiling;
  for (const point of lines.flatMap((line) => line.points)) {
    if (point.raw <= ceiling) {
      raised = Math.max(raised, point.high);
    }
  }
  return raised;
}

// With no x, it is the line's last point.
export function nearestPoint(line, x) {
  if (x === null) {
    return line.points.at(-1);
  }
  return line.points.reduce((best, point) => (Math.abs(point.x - x) < Math.abs(best.x - x) ? point : best));
}
