// The service thins a long curve, so a chart that is zoomed in asks for the records of its range.

import { get } from "../../lib/api.js";
import { PollListener } from "../../lib/polling.js";
import { useContext, useEffect, useState } from "../../lib/preact.js";

const TYPING_PAUSE_MS = 150;

// Returns the stage's curve, with the finer records once they have come. `toX` gives a step's place.
export function useZoomedCurve(run, stage, toX, { from, to }) {
  const listener = useContext(PollListener);
  const [fine, setFine] = useState(null);
  const { curve } = stage;
  const isZoomed = (from !== null || to !== null) && curve.length > 0;
  const before = curve.findLast((record) => toX(record.step) < (from ?? -Infinity));
  const after = curve.find((record) => toX(record.step) > (to ?? Infinity)) ?? curve.at(-1);
  const range = isZoomed ? { first: before?.step ?? 0, last: after.step, stage: stage.number } : null;
  // A new attempt writes the steps since its checkpoint anew.
  const origin = `${stage.number} ${run.attempts}`;

  useEffect(() => {
    if (!range) {
      return undefined;
    }
    let isWanted = true;
    const timer = setTimeout(async () => {
      try {
        const records = await get(`/runs/${run.id}/curve`, range);
        if (isWanted) {
          setFine({ origin, records });
        }
      } catch (error) {
        listener.onError(error);
      }
    }, TYPING_PAUSE_MS);
    return () => {
      isWanted = false;
      clearTimeout(timer);
    };
  }, [JSON.stringify(range), origin]);

  if (!range || fine?.origin !== origin) {
    return curve;
  }
  const byStep = new Map([...fine.records, ...curve].map((record) => [record.step, record]));
  return [...byStep.values()].sort((a, b) => a.step - b.step);
}
