"""The convolutions of cuDNN's graphs. PyTorch does the maths."""


class Convolutions:
    def conv_fprop(self, *, image, weight, padding, stride, dilation):
        def compute(torch, dim, image, weight):
            return torch.conv2d(image, weight, None, stride, padding, dilation)

        return self._convolve(compute, image, weight)

    def conv_wgrad(self, *, image, loss, padding, stride, dilation):
        def compute(torch, dim, image, loss):
            return torch.nn.grad.conv2d_weight(image, dim, loss, stride, padding, dilation)

        return self._convolve(compute, image, loss)

    def conv_dgrad(self, *, loss, filter, padding, stride, dilation):
        def compute(torch, dim, loss, weight):
            return torch.nn.grad.conv2d_input(dim, weight, loss, stride, padding, dilation)

        return self._convolve(compute, loss, filter)

    def _convolve(self, compute, *inputs):
        """The caller must give the result's size, which cuDNN cannot work out for a gradient."""
        import torch

        out = type(inputs[0])(None)

        def run(*arrays):
            return [compute(torch, out.dim, *map(torch.from_numpy, arrays)).numpy()]

        return self._add(run, inputs, out)[0]
