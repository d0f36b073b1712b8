import type { Parameters, Result } from '../../shared/bridge.ts';
import { StagecoachError } from '../../shared/errors.ts';
import { installProvider } from '../stages/probe.ts';
import type { Call } from './commands.ts';

export async function installOffer(
  { host: { hardware }, signal, onProgress }: Call,
  { name }: Parameters<'provider_install'>,
): Promise<Result<'provider_install'>> {
  const { offers } = await hardware.list();
  const offer = offers.find((candidate) =>
    candidate.name.toLowerCase().startsWith(name.toLowerCase()),
  );
  if (!offer) {
    throw new StagecoachError(
      'not_found',
      `The Windows ML catalog has no provider "${name}" for this PC.`,
      offers.length > 0
        ? `It has: ${offers.map((other) => other.name).join(', ')}.`
        : 'It needs Windows 11 24H2 and the Windows App Runtime. Without it, name a library with --provider-library.',
    );
  }
  await installProvider(offer.name, hardware.waits, signal, (fraction) =>
    onProgress({ text: `Installing ${offer.name}`, fraction }),
  );
  return hardware.list({ refresh: true });
}
