/** A field for a model's source, with the catalog's cards as suggestions. */

import React, { type KeyboardEvent, useEffect, useRef, useState } from "react";
import { once } from "../shared/controls";
import { bytes } from "../shared/format";
import type { Card } from "./types";

interface Props {
  cards: Card[];
  text: string;
  /** Whether `text` is what the user has settled on. */
  isChosen: boolean;
  onType: (text: string) => void;
  onChoose: (text: string) => void;
}

export function Picker({ cards, text, isChosen, onType, onChoose }: Props) {
  const [active, setActive] = useState(-1);
  const [isDismissed, setDismissed] = useState(false);
  const list = useRef<HTMLUListElement>(null);
  const words = text.toLowerCase().split(/\s+/);
  const matches =
    isChosen || isDismissed
      ? []
      : cards.filter(({ id, name }) => words.every((word) => `${name} ${id.toLowerCase()}`.includes(word)));
  useEffect(() => {
    list.current?.children[active]?.scrollIntoView({ block: "nearest" });
  }, [active]);

  const onKeyDown = (event: KeyboardEvent) => {
    if (event.key === "Escape" && matches.length) {
      event.stopPropagation(); // or the form would close too
      setActive(-1);
      setDismissed(true);
    } else if (event.key === "ArrowDown" && isDismissed) setDismissed(false);
    else if (event.key === "ArrowDown") setActive(Math.min(active + 1, matches.length - 1));
    else if (event.key === "ArrowUp") setActive(Math.max(active - 1, -1));
    else if (event.key === "Enter" && !isChosen) onChoose(matches[active]?.name ?? text);
    else return;
    event.preventDefault();
  };
  return (
    <div className="exo-picker">
      <label>
        Model
        <input
          className="exo-field"
          role="combobox"
          aria-autocomplete="list"
          aria-controls="exo-cards"
          aria-expanded={matches.length > 0}
          aria-activedescendant={matches[active] && `exo-card-${active}`}
          placeholder="Name, Hub id or folder"
          autoComplete="off"
          spellCheck={false}
          autoFocus
          required
          value={text}
          onKeyDown={onKeyDown}
          onChange={({ target }) => {
            setActive(-1);
            setDismissed(false);
            onType(target.value);
          }}
        />
      </label>
      <ul
        ref={list}
        id="exo-cards"
        role="listbox"
        aria-label="Catalog"
        tabIndex={-1}
        hidden={!matches.length}
        onMouseDown={(event) => event.preventDefault()}
      >
        {matches.map((card, index) => (
          <li
            key={card.name}
            id={`exo-card-${index}`}
            role="option"
            data-fits={card.fits}
            aria-selected={index === active}
            className={`exo-row${card.fits === false ? " exo-muted" : ""}`}
            title={card.fits === false ? `${card.id} needs ${bytes(card.shortfall)} more` : card.id}
            onClick={once(() => onChoose(card.name))}
          >
            <span className="exo-grow">{card.name}</span>
            <span className="exo-note">
              {card.fits === false ? "too large" : card.downloaded && "on disk"}
            </span>
            <span className="exo-size exo-muted">{card.bytes && bytes(card.bytes)}</span>
          </li>
        ))}
      </ul>
    </div>
  );
}
