// Over a slow link, activations travel as float16. So they are rounded to that at every place where a
// model can be cut, whether it is cut there or not. The route and its repairs then can't change a text.
// A float16 graph needs this too: the runtime computes it in float32, and doesn't round between two nodes.
import type { ModelProto } from 'onnx-buf';
import { KERNEL_DOMAIN, KERNEL_PREFIX } from '../../../shared/kernels.ts';
import { makeNode, renameTensors } from '../nodes.ts';
import { graphOf } from '../ports.ts';
import { Edit, withEdit } from './edit.ts';
import { FLOAT, is, widened, type Activations } from './kernel-edit.ts';

/** These can round their own output. */
const ROUNDING = ['Linear', 'Experts'];
const ROUNDS = makeNode('Linear', [], [''], { rounds: 1n }).attribute;

export function roundAtCuts(model: ModelProto, activations: Activations): ModelProto {
  const graph = graphOf(model);
  const edit = new Edit();
  const own = (name: string): string => `${KERNEL_PREFIX}${name}/at_cut`;
  const round = (input: string, output: string, type: number = FLOAT): void => {
    const rounded = type === FLOAT ? output : `${own(output)}/rounded`;
    const nodes = [makeNode(`${KERNEL_DOMAIN}:Round`, [widened(edit, input, type)], [rounded])];
    if (type !== FLOAT) nodes.push(makeNode('Cast', [rounded], [output], { to: BigInt(type) }));
    // The node before them may be named after `output` too.
    for (const node of nodes) edit.keep({ ...node, name: own(node.name) });
  };
  // An earlier stage may have run on other kernels, so inputs are rounded too. Twice is the same as once.
  const inputs = new Set(graph.input.map(({ name }) => name).filter((n) => activations.has(n)));
  for (const name of inputs) round(name, own(name), activations.get(name));
  for (const node of graph.node) {
    const made = node.output.filter((name) => activations.has(name));
    const isFused =
      made.length > 0 && ROUNDING.some((name) => is(node, `${KERNEL_DOMAIN}:${name}`));
    const apart = isFused ? [] : made;
    const renamed = renameTensors(node, (name) =>
      inputs.has(name) || apart.includes(name) ? own(name) : name,
    );
    edit.keep(isFused ? { ...renamed, attribute: [...node.attribute, ...ROUNDS] } : renamed);
    for (const name of apart) round(own(name), name, activations.get(name));
  }
  return withEdit(model, edit);
}
