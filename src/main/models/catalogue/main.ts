// The program that outlines the catalogue's models. Their graphs take seconds to describe, and much
// memory, which a child process gives back.
import { z } from 'zod';
import { readJson } from '../../home/text-files.ts';
import { packagePath } from '../../programs/installation.ts';
import { answerRequests } from '../../programs/program.ts';
import { outlineOf } from '../outline.ts';
import { listingSchema, type Offer } from './catalogue.ts';

answerRequests((_request: object, send: (offer: Offer) => void) => {
  const listings = z
    .array(listingSchema)
    .parse(readJson(packagePath('resources', 'catalogue.json')));
  for (const { config, ...listing } of listings) {
    const [, repository = '', quant] = /\/(.*?)(?:-GGUF:(.*))?$/.exec(listing.source) ?? [];
    const file = quant === undefined ? undefined : { quant, bytes: listing.download_bytes };
    const name = listing.name ?? [repository, quant ?? []].flat().join('-');
    // Each goes by itself, so that the host never parses much at a time.
    send({ ...listing, name, ...outlineOf(config, file) });
  }
  return null;
});
