"""The feature-to-noise ratio: whose features drown in the noise?"""
