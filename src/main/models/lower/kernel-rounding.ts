// Over a slow link, activations travel as float16. So they are rounded to that at every place where a
// model can be cut, whether it is cut there or not. The route and its repairs then can't change a text.
import type { ModelProto } from 'onnx-buf';
import { KERNEL_DOMAIN, KERNEL_PREFIX } from '../../../shared/kernels.ts';
import { makeNode, renameTensors } from '../nodes.ts';
import { graphOf } from '../ports.ts';
import { Edit, withEdit } from './edit.ts';
import { addKernel, FLOAT, is } from './kernel-edit.ts';

const ROUNDS = makeNode('Linear', [], [''], { rounds: 1n }).attribute;

/** `activations` are the float32 tensors that cross a cut anywhere in the model. */
export function roundAtCuts(model: ModelProto, activations: ReadonlySet<string>): ModelProto {
  const graph = graphOf(model);
  const edit = new Edit();
  const own = (name: string): string => `${KERNEL_PREFIX}${name}/at_cut`;
  // An earlier stage may have run on other kernels, so inputs are rounded too. Twice is the same as once.
  const inputs = new Set(graph.input.map(({ name }) => name).filter((n) => activations.has(n)));
  for (const name of inputs) addKernel(edit, 'Round', [name], [own(name), FLOAT], {});
  for (const node of graph.node) {
    const made = node.output.filter((name) => activations.has(name));
    const isFused = made.length > 0 && is(node, `${KERNEL_DOMAIN}:Linear`);
    const apart = isFused ? [] : made;
    const renamed = renameTensors(node, (name) =>
      inputs.has(name) || apart.includes(name) ? own(name) : name,
    );
    edit.keep(isFused ? { ...renamed, attribute: [...node.attribute, ...ROUNDS] } : renamed);
    // One of our nodes keeps the name that `addKernel` would give this one.
    for (const name of apart)
      edit.keep({ ...makeNode(`${KERNEL_DOMAIN}:Round`, [own(name)], [name]), name: own(name) });
  }
  return withEdit(model, edit);
}
