import { create } from '@bufbuild/protobuf';
import { TensorProtoSchema, type NodeProto, type TensorProto } from 'onnx-buf';
import { at } from '../../../shared/lists.ts';
import { externalFields } from '../../../shared/onnx/walk.ts';
import { tensorOf } from '../../../shared/tensor-values.ts';
import { DTYPES, type Dtype } from '../../../shared/tensor.ts';
import type { BlobRef } from '../manifest.ts';
import { inlineTensor, makeNode, type Attributes } from '../nodes.ts';
import { groupsIn, zeroPointBytesIn } from './formats.ts';
import type { Weight } from './weights.ts';

/** Collects nodes, and the stored weights that they read. Each method returns a tensor's name. */
export class GraphBuilder {
  readonly nodes: NodeProto[] = [];
  readonly initializers: TensorProto[] = [];

  node(
    operator: string,
    inputs: string[],
    outputs: string | string[],
    attributes?: Attributes,
  ): string {
    const names = [outputs].flat();
    this.nodes.push(makeNode(operator, inputs, names, attributes));
    return at(names, 0);
  }

  integers(name: string, values: number[], shape = [values.length]): string {
    this.initializers.push(inlineTensor(tensorOf(name, 'int64', shape, values)));
    return name;
  }

  floats(name: string, { shape, data }: Weight): string {
    return this.stored(name, 'float32', shape, data);
  }

  /** Multiplies by a `[outputs, inputs]` weight, as checkpoints store it, and adds the bias. */
  linear(input: string, name: string, weight: Weight, bias?: Weight): string {
    const product = bias ? `${name}/unbiased` : name;
    const [rows = 0, columns = 0] = weight.shape;
    if (weight.quantized) {
      const { bits, groupSize, scales, zeroPoints } = weight.quantized;
      const groups = groupsIn(columns, weight.quantized);
      const inputs = [
        input,
        this.stored(`${name}.weight`, 'uint8', [rows, groups, (groupSize * bits) / 8], weight.data),
        this.stored(`${name}.scales`, 'float32', [rows, groups], scales),
      ];
      if (zeroPoints) {
        const shape = [rows, zeroPointBytesIn(columns, weight.quantized)];
        inputs.push(this.stored(`${name}.zero_points`, 'uint8', shape, zeroPoints));
      }
      this.node('com.microsoft:MatMulNBits', inputs, product, {
        K: BigInt(columns),
        N: BigInt(rows),
        bits: BigInt(bits),
        block_size: BigInt(groupSize),
        // Activations in int8: the only level with fast CPU kernels.
        accuracy_level: 4n,
      });
    } else {
      // With transB, import transposes nothing, and a tied head shares the embedding's file.
      const inputs = [input, this.floats(`${name}.weight`, weight)];
      this.node('com.microsoft:FusedMatMul', inputs, product, { transB: 1n });
    }
    return bias ? this.node('Add', [product, this.floats(`${name}.bias`, bias)], name) : name;
  }

  lookUp(tokens: string, name: string, table: Weight): string {
    if (!table.quantized)
      return this.node('Gather', [this.floats(`${name}.weight`, table), tokens], name);
    const { bits, groupSize, scales } = table.quantized;
    const [rows = 0, columns = 0] = table.shape;
    // A tied head reads the same bytes through an initializer of its own: a Reshape would copy them.
    const inputs = [
      this.stored(`${name}.weight`, 'uint8', [rows, (columns * bits) / 8], table.data),
      tokens,
      this.stored(`${name}.scales`, 'float32', [rows, columns / groupSize], scales),
    ];
    return this.node('com.microsoft:GatherBlockQuantized', inputs, name, {
      bits: BigInt(bits),
      block_size: BigInt(groupSize),
      gather_axis: 0n,
      quantize_axis: 1n,
    });
  }

  private stored(name: string, dtype: Dtype, shape: readonly number[], blob: BlobRef): string {
    const fields = { name, dataType: DTYPES[dtype].onnx, dims: shape.map(BigInt) };
    this.initializers.push(
      create(TensorProtoSchema, { ...fields, ...externalFields(blob.hash, 0, blob.bytes) }),
    );
    return name;
  }
}
